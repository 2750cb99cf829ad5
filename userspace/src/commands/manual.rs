//! `cgmeter completions` and `cgmeter manual`, both made from the command line's definition.

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::cli::Cli;

pub fn completions(shell: Shell) -> Result<ExitCode> {
    // The script goes to memory first, because the generator panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "cgmeter", &mut script);
    super::ignore_closed_pipe(io::stdout().write_all(&script))?;
    Ok(ExitCode::SUCCESS)
}

pub fn manual(dir: &Path) -> Result<ExitCode> {
    let cannot_write = || format!("cannot write to {}", dir.display());
    std::fs::create_dir_all(dir).with_context(cannot_write)?;
    clap_mangen::generate_to(Cli::command(), dir).with_context(cannot_write)?;
    Ok(ExitCode::SUCCESS)
}
