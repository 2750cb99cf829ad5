//! The checks that CI runs, and the benchmark.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::cache::build_dir;
use crate::target::Target;
use crate::{as_root, bpf, debian, finish, lab};

/// The module of the tests that run on a kernel of the user's.
const GIVEN_KERNEL: &str = "given_kernel::";

/// The folder of outside test data. The unit tests that need it are otherwise reported as ignored.
const TEST_DATA: &str = "CGMETER_TEST_DATA";

pub fn unprivileged(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo fmt --all --check").run()?;
    cmd!(sh, "cargo fmt --manifest-path ebpf/Cargo.toml --check").run()?;
    cargo(sh, "clippy")?.args(["--all-targets", "--", "-Dwarnings"]).run()?;
    let with_data = sh.var_os(TEST_DATA).map(|_| "--include-ignored");
    Ok(cargo(sh, "test")?.args(["--lib", "--bins", "--"]).args(with_data).run()?)
}

pub fn everything(sh: &Shell, full: bool) -> Result<()> {
    unprivileged(sh)?;
    bpf::clippy(sh)?;
    bpf::verify(sh)?;
    end_to_end(sh, &[], full)
}

pub fn end_to_end(sh: &Shell, filters: &[String], full: bool) -> Result<()> {
    let options = ["--skip", GIVEN_KERNEL].into_iter().chain(full.then_some("--include-ignored"));
    run_end_to_end(sh, None, options.chain(filters.iter().map(String::as_str)))
}

pub fn on_kernel(sh: &Shell, image: &Path) -> Result<()> {
    let image = image.canonicalize().with_context(|| format!("cannot open {}", image.display()))?;
    run_end_to_end(sh, Some(&image), ["--include-ignored", GIVEN_KERNEL])
}

/// They run one at a time, since most of them measure the whole machine.
fn run_end_to_end<'a>(
    sh: &Shell,
    kernel: Option<&Path>,
    args: impl IntoIterator<Item = &'a str>,
) -> Result<()> {
    let (tests, dir) = (test_executable(sh)?, sh.create_temp_dir()?);
    let args = Vec::from_iter(args);
    check_some_will_run(sh, &tests, &args)?;
    let (binaries, socket) = (lab::part(sh, "binaries/amd64")?, dir.path().join("lab"));
    lab::serve(sh, &socket)?;
    let mut command = as_root("env");
    command.arg(format!("CGMETER_LAB={}", socket.display()));
    command.arg(format!("CGMETER_BINARIES={}", binaries.display()));
    command.args(kernel.map(|image| format!("CGMETER_KERNEL={}", image.display())));
    finish(command.arg(tests).args(["--test-threads=1", "--show-output"]).args(args))
}

/// The harness calls it a pass if the names match no test, or only ignored ones.
fn check_some_will_run(sh: &Shell, tests: &Path, args: &[&str]) -> Result<()> {
    let count = |only: &[&str]| {
        let list = cmd!(sh, "{tests} --list --format=terse {only...} {args...}").read()?;
        anyhow::Ok(list.lines().count())
    };
    let matched = count(&[])?;
    ensure!(matched != 0, "no end-to-end test has such a name");
    let some_run = args.contains(&"--include-ignored") || count(&["--ignored"])? < matched;
    ensure!(some_run, "only slow tests have such a name; add --full");
    Ok(())
}

pub fn bench(sh: &Shell, args: &[String]) -> Result<()> {
    // `redis-tools` holds the server too, and unlike `redis-server` starts no service.
    debian::install(sh, &["libbpf-tools", "linux-perf", "redis-tools"])?;
    let built = Target::host().build(sh, &["cgmeter", "load", "bench"])?;
    finish(as_root(built.join("bench")).arg("--atop").arg(lab::part(sh, "atop")?).args(args))
}

fn cargo<'a>(sh: &'a Shell, verb: &str) -> Result<Cmd<'a>> {
    Ok(cmd!(sh, "cargo {verb} --locked --workspace")
        .env("CARGO_BUILD_BUILD_DIR", build_dir("dev")?))
}

/// Builds the end-to-end tests as the user, so that only running them takes root.
fn test_executable(sh: &Shell) -> Result<PathBuf> {
    let format = "--message-format=json-render-diagnostics";
    let messages = cargo(sh, "test")?.args(["--test=e2e", "--no-run", format]).read()?;
    let messages = messages.lines().flat_map(serde_json::from_str::<serde_json::Value>);
    let mut artifacts = messages.filter(|message| message["target"]["name"] == "e2e");
    let executable = artifacts.find_map(|message| Some(message["executable"].as_str()?.into()));
    executable.context("cargo built no end-to-end tests")
}
