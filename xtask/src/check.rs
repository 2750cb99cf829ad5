//! The lints and the unit tests.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::target::{Profile, Target};

/// The folder of outside test data. The unit tests that need it are otherwise reported as ignored.
const TEST_DATA: &str = "CGMETER_TEST_DATA";

pub fn lints(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo fmt --all --check").run()?;
    cmd!(sh, "cargo fmt --manifest-path ebpf/Cargo.toml --check").run()?;
    let clippy = Target::host().cargo(sh, "clippy", Profile::Tested)?;
    Ok(clippy.args(["--all-targets", "--", "-Dwarnings"]).run()?)
}

pub fn unit_tests(sh: &Shell) -> Result<()> {
    let with_data = sh.var_os(TEST_DATA).map(|_| "--include-ignored");
    let test = Target::host().cargo(sh, "test", Profile::Tested)?;
    Ok(test.args(["--lib", "--bins", "--", "--format=terse"]).args(with_data).run()?)
}
