//! The development chores, so that CI and a laptop run the same commands.

mod bpf;
mod cache;
mod check;
mod collector;
mod debian;
mod dist;
mod kernels;
mod lab;
mod libvirt;
mod target;
mod test;
mod toolchain;

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use clap::Parser;
use xshell::Shell;

use crate::target::{Profile, Target};

#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Build cgmeter and run it, through sudo when needed
    Run {
        /// cgmeter's arguments
        #[arg(last = true, default_value = "run")]
        args: Vec<String>,
    },
    /// Rebuild the BPF objects and the binary
    Build {
        /// Stop after the BPF objects
        #[arg(long)]
        bpf_only: bool,
    },
    /// Run rustfmt, Clippy and the unit tests, which need no root and no download but crates
    Check,
    /// Run those checks, and the end-to-end tests that need only this host and root or sudo
    Test(test::TestArgs),
    /// Measure cgmeter's cost beside its peers'
    Bench {
        /// The benchmark's arguments; try `-- --help`
        #[arg(last = true)]
        args: Vec<String>,
    },
    /// Stage incidents and healthy hosts with real programs, and grade what `why` says of them
    #[command(disable_help_flag = true)]
    Score {
        /// The names of cases, and options; try `--help`
        #[arg(allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Build a static binary, a tarball and a Debian package
    Dist {
        #[arg(long, default_value = Target::host().triple, value_parser = Target::parse)]
        target: &'static Target,
        /// Pack the binary that is there already, as after signing it
        #[arg(long)]
        no_build: bool,
    },
}

fn main() -> Result<()> {
    let sh = Shell::new()?;
    sh.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
    match Task::parse() {
        Task::Run { args } => run(&sh, &args),
        Task::Build { bpf_only } => {
            bpf::rebuild(&sh)?;
            if !bpf_only {
                build_release(&sh, Target::host())?;
            }
            Ok(())
        }
        Task::Check => {
            check::lints(&sh)?;
            check::unit_tests(&sh)
        }
        Task::Test(args) => test::test(&sh, &args),
        Task::Bench { args } => bench(&sh, &args),
        Task::Score { args } => score(&sh, &args),
        Task::Dist { target, no_build } => {
            if !no_build {
                build_release(&sh, Target::host())?;
                build_release(&sh, target)?;
            }
            let dist::Packed { tarball, package } = dist::pack(&sh, target, Profile::Release)?;
            println!("{}\n{}", tarball.display(), package.display());
            Ok(())
        }
    }
}

/// Builds cgmeter for `target`, and returns the binary's path.
fn build_release(sh: &Shell, target: &Target) -> Result<PathBuf> {
    Ok(target.build(sh, Profile::Release, &["cgmeter"])?.join("cgmeter"))
}

fn run(sh: &Shell, args: &[String]) -> Result<()> {
    if bpf::sources_changed(sh)? {
        bpf::rebuild(sh)?;
    }
    let binary = build_release(sh, Target::host())?;
    Err(as_root(binary).args(args).exec().into())
}

fn bench(sh: &Shell, args: &[String]) -> Result<()> {
    // `redis-tools` holds the server too, and unlike `redis-server` starts no service.
    debian::install(sh, &["libbpf-tools", "linux-perf", "redis-tools"])?;
    let built = Target::host().build(sh, Profile::Release, &["cgmeter", "load", "bench"])?;
    let atop = lab::part(sh, "atop", Profile::Release)?;
    finish(as_root(built.join("bench")).arg("--atop").arg(atop).args(args))
}

fn score(sh: &Shell, args: &[String]) -> Result<()> {
    let binaries = ["cgmeter", "load", "scenario", "score"];
    let built = Target::host().build(sh, Profile::Tested, &binaries)?;
    let dir = sh.create_temp_dir()?;
    let socket = dir.path().join("lab");
    lab::serve(sh, &socket, Profile::Tested)?;
    let mut command = as_root("env");
    command.arg(format!("CGMETER_LAB={}", socket.display()));
    finish(command.arg(built.join("score")).args(args))
}

/// A command that runs `program` as root and keeps cgmeter's environment variables.
fn as_root(program: impl AsRef<Path>) -> Command {
    if rustix::process::geteuid().is_root() {
        return Command::new(program.as_ref());
    }
    let mut sudo = Command::new("sudo");
    for (name, _) in std::env::vars_os() {
        if let Some(name) = name.to_str()
            && (name.starts_with("OTEL_") || name.starts_with("CGMETER_"))
        {
            sudo.arg(format!("--preserve-env={name}"));
        }
    }
    sudo.arg(program.as_ref());
    sudo
}

/// Runs a command to its end, and fails if it does.
fn finish(command: &mut Command) -> Result<()> {
    let status = command.status()?;
    anyhow::ensure!(status.success(), "{} failed: {status}", command.get_program().display());
    Ok(())
}
