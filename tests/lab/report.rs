//! `report`, in a real browser. The test leaves the pages and their screenshots in cargo's `tmp`
//! folder.

use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host;
use cgmeter_tests::load::Process;

use crate::host::recording::{from, record};
use crate::lab;
use crate::lab::browser::Browser;

const HOSTILE_NAME: &str = "<img src=x onerror=alert(1)>\"'&amp;{{7*7}}";

/// A colour counts as light if its red channel is above this, and as dark if it is below.
const MID_GREY: u64 = 128;

/// Expressions that must be true on any page. The third opens every workload for those after it.
const CHECKS: [&str; 6] = [
    "document.querySelectorAll('img, script, link, iframe').length == 0",
    "performance.getEntriesByType('resource').length == 0",
    "(document.querySelectorAll('details').forEach(details => details.open = true), document.documentElement.scrollWidth <= innerWidth)",
    "[...document.querySelectorAll('details')].every(details => details.querySelectorAll('svg').length == 2)",
    "[...document.querySelectorAll('details')].every(details => details.querySelector('polygon').getBoundingClientRect().height > 100)",
    "[...document.querySelectorAll('a')].every(link => document.querySelector(link.hash))",
];

pub fn a_page_of_3_or_300_workloads_is_right_in_light_and_dark() -> Result<()> {
    lab::part("chromedriver")?;
    let pages = [3, 300]
        .map(|count| Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("report-{count}.html")));
    write_a_page(3, &pages[0])?;
    write_a_page(300, &pages[1])?;
    let browser = Browser::start()?;
    for (page, min_workloads) in pages.iter().zip([1, 250]) {
        for scheme in ["light", "dark"] {
            browser.open(page, scheme)?;
            browser.screenshot(&page.with_extension(format!("{scheme}.png")))?;
            for check in CHECKS {
                ensure!(browser.evaluate(check)? == true, "{}: {check}", page.display());
            }
            check_colours(&browser, scheme)?;
            let workloads = browser.evaluate("document.querySelectorAll('details').length")?;
            ensure!(workloads.as_u64() >= Some(min_workloads));
            let first_cell = browser.evaluate("document.querySelector('#delays td').innerText")?;
            ensure!(first_cell == HOSTILE_NAME);
            let log = browser.log()?;
            ensure!(log[0].is_null(), "{log}");
        }
    }
    Ok(())
}

/// The background must follow the scheme, and the text of the page and its charts must contrast.
fn check_colours(browser: &Browser, scheme: &str) -> Result<()> {
    let red = |element: &str, property: &str| {
        let first_number = format!("+getComputedStyle({element}).{property}.match(/[0-9]+/)[0]");
        anyhow::Ok(browser.evaluate(&first_number)?.as_u64())
    };
    let is_dark = scheme == "dark";
    let text_reds =
        [red("document.body", "color")?, red("document.querySelector('svg text')", "fill")?];
    let background_red = red("document.body", "backgroundColor")?;
    let background_is_dark = background_red < Some(MID_GREY);
    ensure!(background_is_dark == is_dark, "{scheme}: the background has {background_red:?}");
    for text_red in text_reds {
        let text_is_light = text_red > Some(MID_GREY);
        ensure!(text_is_light == is_dark, "{scheme}: the text has {text_reds:?}");
    }
    Ok(())
}

/// Records workloads that share a CPU, and writes their report. For a while a real-time hog takes
/// most of that CPU. Then the agent restarts, which leaves a gap in the recording.
fn write_a_page(workloads: usize, page: &Path) -> Result<()> {
    let dir = tempfile::tempdir()?;
    let top = Cgroup::fresh()?;
    let cpu = host::last_cpu()?;
    let crowd = format!("crowd {} {} 50 --cpu {cpu}", top.dir.display(), workloads - 1);
    let _crowd = Process::load(&top, &crowd)?.ready()?;
    let hog = top.child(HOSTILE_NAME)?;
    let flags = format!("--interval 200ms --include {}/*", top.path);
    let agent = record(dir.path(), &flags)?;
    sleep(Duration::from_secs(1));
    let load = Process::load(&hog, &format!("bursts 80 100 --cpu {cpu} --fifo 1"))?;
    sleep(Duration::from_secs(2));
    drop(load);
    agent.stop()?;
    record(dir.path(), &format!("{flags} --duration 1s"))?.wait()?.succeeded()?;
    from(dir.path(), &format!("report -o {}", page.display()))?.succeeded()?;
    Ok(())
}
