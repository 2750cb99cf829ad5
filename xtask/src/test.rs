//! `cargo xtask test`: what each tier builds, sets up and runs. `tests/table.rs` says which
//! end-to-end test is in which.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::target::{Profile, Target};
use crate::{as_root, check, finish, lab};

#[derive(clap::Args)]
pub struct TestArgs {
    /// Run only the end-to-end tests whose names contain one of these, whatever their tier
    names: Vec<String>,
    /// Run the guests, the outside servers and the longer measurements, and check the BPF objects
    #[arg(long, conflicts_with = "names")]
    lab: bool,
    /// Run everything, the slowest tests too, on the release build
    #[arg(long, conflicts_with = "lab")]
    full: bool,
    /// Run only the guest scenarios, on this kernel for x86_64 or arm64
    #[arg(long, value_name = "IMAGE", conflicts_with_all = ["full", "lab"])]
    kernel: Option<PathBuf>,
    /// List the end-to-end tests, and run nothing
    #[arg(long)]
    list: bool,
    /// Print what each end-to-end test measured. That is the default for tests chosen by name
    #[arg(long)]
    show_output: bool,
}

impl TestArgs {
    fn tiers(&self) -> &'static str {
        if self.kernel.is_some() {
            "given-kernel"
        } else if self.full || !self.names.is_empty() {
            "host,lab,full"
        } else if self.lab {
            "lab"
        } else {
            "host"
        }
    }

    /// The build of the agent that the end-to-end tests drive.
    fn profile(&self) -> Profile {
        if self.full { Profile::Release } else { Profile::Tested }
    }
}

pub fn test(sh: &Shell, args: &TestArgs) -> Result<()> {
    let runs_whole_tiers = args.names.is_empty() && args.kernel.is_none() && !args.list;
    let checks_the_code = runs_whole_tiers && !args.lab;
    let prepares_the_lab = runs_whole_tiers && (args.lab || args.full);
    let kernel = args.kernel.as_deref().map(absolute).transpose()?;

    if checks_the_code {
        check::lints(sh)?;
    }
    let runner = build(sh, checks_the_code)?;
    let selection = [&[format!("--tier={}", args.tiers())], &args.names[..]].concat();
    if args.list {
        return Ok(cmd!(sh, "{runner} --list {selection...}").quiet().run()?);
    }
    if checks_the_code {
        check::unit_tests(sh)?;
    }
    if prepares_the_lab {
        lab::prepare(sh, args.profile())?;
    }

    let binaries = lab::binaries(sh, Target::host(), args.profile())?;
    let dir = sh.create_temp_dir()?;
    let socket = dir.path().join("lab");
    lab::serve(sh, &socket, args.profile())?;
    let mut command = as_root("env");
    command.arg(format!("CGMETER_LAB={}", socket.display()));
    command.arg(format!("CGMETER_BINARIES={}", binaries.display()));
    if let Some(image) = kernel {
        command.arg(format!("CGMETER_KERNEL={}", image.display()));
    }
    command.arg(runner).args(selection);
    if args.show_output || !args.names.is_empty() {
        command.arg("--show-output");
    }
    finish(&mut command)
}

fn absolute(image: &Path) -> Result<PathBuf> {
    image.canonicalize().with_context(|| format!("cannot open {}", image.display()))
}

/// Builds all that runs on this machine in one call, which keeps every CPU busy, and returns the
/// program that runs the end-to-end tests. It builds as the user; only running them takes root.
fn build(sh: &Shell, with_unit_tests: bool) -> Result<PathBuf> {
    let tests = if with_unit_tests { "--tests" } else { "--test=e2e" };
    let build = Target::host().cargo(sh, "build", Profile::Tested)?;
    let messages =
        build.args(["--bins", tests, "--message-format=json-render-diagnostics"]).read()?;
    let mut messages = messages.lines().flat_map(serde_json::from_str::<Value>);
    let runner = messages.find(|message| message["target"]["name"] == "e2e");
    let runner = runner.context("cargo built no end-to-end tests")?;
    Ok(runner["executable"].as_str().context("the end-to-end tests are no program")?.into())
}
