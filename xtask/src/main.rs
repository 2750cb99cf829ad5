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
mod toolchain;

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use clap::Parser;
use xshell::Shell;

use crate::target::Target;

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
    /// Run those checks, the BPF programs' and the end-to-end tests, and set up what they need
    Test {
        /// Run only the end-to-end tests whose names contain one of these
        filters: Vec<String>,
        /// Also run the slow guests and peers
        #[arg(long)]
        full: bool,
        /// Run only the guest scenarios, on this kernel for x86_64 or arm64
        #[arg(long, value_name = "IMAGE", conflicts_with_all = ["full", "filters"])]
        kernel: Option<PathBuf>,
    },
    /// Measure cgmeter's cost beside its peers'
    Bench {
        /// The benchmark's arguments; try `-- --help`
        #[arg(last = true)]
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
        Task::Run { args } => {
            if bpf::sources_changed(&sh)? {
                bpf::rebuild(&sh)?;
            }
            let binary = Target::host().build(&sh, &["cgmeter"])?.join("cgmeter");
            Err(as_root(&binary).args(args).exec().into())
        }
        Task::Build { bpf_only: true } => bpf::rebuild(&sh),
        Task::Build { bpf_only: false } => {
            bpf::rebuild(&sh)?;
            Target::host().build(&sh, &["cgmeter"]).map(drop)
        }
        Task::Check => check::unprivileged(&sh),
        Task::Test { kernel: Some(image), .. } => check::on_kernel(&sh, &image),
        Task::Test { filters, full, .. } if filters.is_empty() => check::everything(&sh, full),
        Task::Test { filters, full, .. } => check::end_to_end(&sh, &filters, full),
        Task::Bench { args } => check::bench(&sh, &args),
        Task::Dist { target, no_build } => {
            for target in [Target::host(), target].into_iter().filter(|_| !no_build) {
                target.build(&sh, &["cgmeter"])?;
            }
            let dist::Packed { tarball, package } = dist::pack(&sh, target)?;
            println!("{}\n{}", tarball.display(), package.display());
            Ok(())
        }
    }
}

/// A command that runs `program` as root and keeps cgmeter's environment variables.
fn as_root(program: impl AsRef<Path>) -> Command {
    if rustix::process::geteuid().is_root() {
        return Command::new(program.as_ref());
    }
    let ours = |name: &String| name.starts_with("OTEL_") || name.starts_with("CGMETER_");
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()).filter(ours);
    let mut sudo = Command::new("sudo");
    sudo.args(names.map(|name| format!("--preserve-env={name}"))).arg(program.as_ref());
    sudo
}

/// Runs a command to its end, and fails if it does.
fn finish(command: &mut Command) -> Result<()> {
    let status = command.status()?;
    anyhow::ensure!(status.success(), "{} failed: {status}", command.get_program().display());
    Ok(())
}
