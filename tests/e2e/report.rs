//! `report`, in a real browser. It leaves its pages and their pictures in cargo's `tmp` folder.

use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host;
use cgmeter_tests::load::Process;

use crate::browser::Browser;
use crate::lab;
use crate::recording::{from, record};

const HOSTILE: &str = "<img src=x onerror=alert(1)>\"'&amp;{{7*7}}";

/// What must hold of any page, with every workload opened.
const CHECKS: [&str; 6] = [
    "document.querySelectorAll('img, script, link, iframe').length == 0",
    "performance.getEntriesByType('resource').length == 0",
    "(document.querySelectorAll('details').forEach(it => it.open = true), document.documentElement.scrollWidth <= innerWidth)",
    "[...document.querySelectorAll('details')].every(it => it.querySelectorAll('svg').length == 2)",
    "[...document.querySelectorAll('details')].every(it => it.querySelector('polygon').getBoundingClientRect().height > 100)",
    "[...document.querySelectorAll('a')].every(it => document.querySelector(it.hash))",
];

pub fn a_page_of_3_or_300_workloads_is_right_in_light_and_dark() -> Result<()> {
    lab("chromedriver")?;
    let pages = [3, 300]
        .map(|count| Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("report-{count}.html")));
    write_a_page(3, &pages[0]).and_then(|()| write_a_page(300, &pages[1]))?;
    let browser = Browser::start()?;
    for (page, least) in pages.iter().zip([1, 250]) {
        for (scheme, is_dark) in [("light", false), ("dark", true)] {
            browser.open(page, scheme)?;
            browser.screenshot(&page.with_extension(format!("{scheme}.png")))?;
            for check in CHECKS {
                ensure!(browser.evaluate(check)? == true, "{}: {check}", page.display());
            }
            let red = |style| {
                browser
                    .evaluate(&format!("+getComputedStyle({style}.match(/[0-9]+/)[0]"))
                    .map(|it| it.as_u64())
            };
            let inks =
                [red("document.body).color")?, red("document.querySelector('svg text')).fill")?];
            let page_is_dark = red("document.body).backgroundColor")? < Some(128);
            ensure!(
                page_is_dark == is_dark && inks.iter().all(|ink| (*ink > Some(128)) == is_dark),
                "{scheme}: {inks:?}"
            );
            ensure!(
                browser.evaluate("document.querySelectorAll('details').length")?.as_u64()
                    >= Some(least)
            );
            ensure!(browser.evaluate("document.querySelector('#delays td').innerText")? == HOSTILE);
            let log = browser.log()?;
            ensure!(log[0].is_null(), "{log}");
        }
    }
    Ok(())
}

/// They share a CPU, and for a while a real-time hog takes most of it. Then the agent is away for a moment.
fn write_a_page(workloads: usize, page: &Path) -> Result<()> {
    let (dir, top, cpu) = (tempfile::tempdir()?, Cgroup::fresh()?, host::last_cpu()?);
    let crowd = format!("crowd {} {} 50 --cpu {cpu}", top.dir.display(), workloads - 1);
    let (_crowd, hog) = (Process::load(&top, &crowd)?.ready()?, top.child(HOSTILE)?);
    let flags = format!("--interval 200ms --include {}/*", top.path);
    let agent = record(dir.path(), &flags)?;
    sleep(Duration::from_secs(1));
    let load = Process::load(&hog, &format!("bursts 80 100 --cpu {cpu} --fifo 1"))?;
    sleep(Duration::from_secs(2));
    drop(load);
    agent.stop()?;
    record(dir.path(), &format!("{flags} --duration 1s"))?.wait()?.succeeded()?;
    from(dir.path(), &format!("report -o {}", page.display()))?.succeeded().map(drop)
}
