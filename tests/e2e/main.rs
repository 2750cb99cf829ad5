//! Tests that drive the built binary. They need root, and the lab that
//! `cargo xtask test` sets up; without either they fail.

mod backends;
mod browser;
mod churn;
mod commands;
mod connections;
mod containers;
mod delivery;
mod deploy;
mod events;
mod faults;
mod given_kernel;
mod guest;
mod incidents;
mod kernels;
mod libvirt;
mod listen;
mod otlp;
mod profile;
mod recording;
mod released;
mod report;
mod request_size;
mod runtimes;
mod scraping;
mod tenants;
mod terminal;

use std::env;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

/// The path of a part of the lab, which xtask sets up if it must. `xtask/src/lab.rs` has the names.
/// That can take minutes, so a test asks before it starts to measure.
fn lab(part: &str) -> Result<PathBuf> {
    let socket = env::var_os("CGMETER_LAB").context("run these tests with `cargo xtask test`")?;
    let mut xtask = UnixStream::connect(socket)?;
    writeln!(xtask, "{part}")?;
    let answer = io::read_to_string(xtask)?;
    ensure!(answer.starts_with('/'), answer);
    Ok(answer.into())
}
