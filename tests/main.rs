//! Tests that drive the built binary. They need root, and `cargo xtask test` starts them.
//!
//! [`table`] lists them all, and [`runner`] runs them.

mod host;
mod lab;
mod runner;
mod table;

use std::process::ExitCode;

fn main() -> anyhow::Result<ExitCode> {
    runner::main()
}
