//! What is in `deploy/` and in the packages, put to use.

pub mod chart;
mod cluster;
pub mod dashboard;
pub mod fleet;
pub mod gateway;
pub mod kubelet;
pub mod package;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use cgmeter_tests::wait_for;

use crate::host::node::stdout;
use crate::lab;

/// A file of the checkout.
fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// One of the lab's programs, with arguments that hold no blanks.
fn tool(name: &str, args: &str) -> Result<Command> {
    let mut command = Command::new(lab::part(name)?);
    command.args(args.split_whitespace());
    Ok(command)
}

/// Unpacks the tarball as `/run/unpacked`.
fn unpack() -> Result<()> {
    std::fs::create_dir("/run/unpacked")?;
    let mut tar = Command::new("tar");
    tar.args(["--strip-components=1", "-C", "/run/unpacked", "-xzf"]);
    stdout(tar.arg(lab::part("tarball/amd64")?))?;
    Ok(())
}

fn get(url: &str) -> Result<String> {
    Ok(ureq::get(url).call()?.into_body().read_to_string()?)
}

/// Scrapes the agent until one series has all of `words`, and returns its value.
fn wait_for_series(words: &[&str]) -> Result<f64> {
    wait_for(&format!("a series with {words:?}"), || {
        let page = get("http://127.0.0.1:9464/metrics")?;
        let line = page.lines().find(|line| words.iter().all(|word| line.contains(word)));
        Ok(line.and_then(|line| line.rsplit(' ').next()?.parse().ok()))
    })
}
