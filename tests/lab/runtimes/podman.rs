//! Podman, with one image that holds the `load` binary.

use std::os::unix::net::UnixStream;
use std::process::Command;

use anyhow::Result;
use cgmeter_tests::load::Process;
use cgmeter_tests::{binary, wait_until};

use crate::host::node::{Node, shell, stdout};
use crate::lab;

pub const IMAGE: &str = "registry.test:5000/load:1.2";

/// With these flags, Podman needs neither overlayfs nor systemd.
const GLOBAL_FLAGS: &str =
    "--storage-driver vfs --cgroup-manager cgroupfs --events-backend file --runtime runc";

pub struct Podman<'a> {
    node: &'a Node,
}

impl<'a> Podman<'a> {
    pub fn new(node: &'a Node) -> Result<Self> {
        shell(&format!("tar -chf /run/load.tar -C {} load", binary("").display()))?;
        let podman = Self { node };
        // The image's default command only sleeps, as a pod's sandbox must.
        let change = r#"--change=CMD=["/load","hoard","0"]"#;
        podman.output(&format!("import -q {change} /run/load.tar {IMAGE}"))?;
        Ok(podman)
    }

    pub fn command(&self, args: &str) -> Result<Command> {
        let mut command = self.node.command(lab::part("podman")?)?;
        command.args(GLOBAL_FLAGS.split(' ')).args(args.split_whitespace());
        Ok(command)
    }

    /// The command line with which a script calls Podman.
    pub fn invocation() -> Result<String> {
        Ok(format!("{} {GLOBAL_FLAGS}", lab::part("podman")?.display()))
    }

    pub fn output(&self, args: &str) -> Result<String> {
        stdout(&mut self.command(args)?)
    }

    /// `podman run ARGS`, in the node's network and below its cgroup.
    pub fn run(&self, args: &str) -> Result<Command> {
        let limits = "--ulimit nofile=1024:1024 --ulimit nproc=1024:1024";
        let parent = &self.node.top.path;
        self.command(&format!("run --network host {limits} --cgroup-parent {parent} {args}"))
    }

    pub fn cgroup_of(&self, id: &str) -> String {
        format!("{}/libpod-{id}", self.node.top.path)
    }

    /// Serves Docker's API.
    pub fn serve(&self, socket: &str) -> Result<Process> {
        let serve = format!("system service --time 0 unix://{socket}");
        let service = Process::spawn(&mut self.command(&serve)?)?;
        wait_until("Podman's socket", || Ok(UnixStream::connect(socket).is_ok()))?;
        Ok(service)
    }
}
