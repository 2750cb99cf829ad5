//! A name that is made to forge a line or to control a terminal, in the outputs about the past.

use anyhow::{Result, ensure};
use cgmeter_tests::agent::{cgmeter, output};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::load::burn;
use cgmeter_tests::wait_for;
use serde_json::Value;

use crate::host::listen::{get, listen};

/// The kernel refuses a newline in a cgroup's name, but a unit's name is unescaped.
const UNIT: &str = "a\\x0aNext: reboot\r\x1b[2J\u{9b}\u{202e}.service";

/// Its name reads as the other's does once that is escaped.
const ESCAPE: &str = "b\x1b";
const LOOK_ALIKE: &str = r"b\u{1b}";

fn check_plain(what: &str, text: &str) -> Result<()> {
    ensure!(text.contains("Next: reboot"), "{what} lacks the name: {text}");
    ensure!(!text.contains("\nNext: reboot"), "{what} has a forged line");
    ensure!(!text.contains(['\r', '\x1b', '\u{9b}', '\u{202e}']), "{what} has a control character");
    Ok(())
}

pub fn a_name_forges_nothing_in_errors_json_or_metrics() -> Result<()> {
    let top = Cgroup::fresh()?;
    let (_agent, address) = listen(&format!("--interval 50ms --include {}", top.path))?;
    let unit_parent = top.child("unit")?;
    let cgroups = [unit_parent.child(UNIT)?, top.child(ESCAPE)?, top.child(LOOK_ALIKE)?];
    // An error suggests the workloads of the last interval that had any, so the unit runs last.
    for cgroup in cgroups.iter().rev() {
        burn(cgroup, 5)?;
    }
    let labels = [r"Next: reboot", r#"name="b\\u{1b}""#, r#"name="b\\u{5c}u{1b}""#];
    let page = wait_for("three series", || {
        let page = get(&address, "/metrics")?;
        let has_all = labels.iter().all(|label| page.contains(label));
        Ok(has_all.then_some(page))
    })?;
    check_plain("/metrics", &page)?;

    let ask = |args: &str| output(&mut cgmeter(&format!("{args} --from {address}")));
    check_plain("the error", &ask("why nobody --duration 1h")?.stderr)?;
    let why = format!("why {} --duration 1h", unit_parent.path);
    for args in ["stat", "stat --format csv", "stat --format json", &why] {
        check_plain(args, &ask(args)?.succeeded()?.stdout)?;
    }
    let json = ask(&format!("{why} --format json"))?.succeeded()?.stdout;
    check_plain("why's JSON", &json)?;
    ensure!(serde_json::from_str::<Value>(&json)?["cgroup"] == cgroups[0].path);

    let history = ureq::get(format!("http://{address}/history")).call()?.into_body().into_reader();
    check_plain("/history", &std::io::read_to_string(flate2::read::GzDecoder::new(history))?)
}
