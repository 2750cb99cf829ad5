//! The agent when strace makes its system calls fail.

use std::process::Command;

use anyhow::{Result, ensure};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host::Steal;
use cgmeter_tests::load::{Process, burn};
use cgmeter_tests::receiver::Mood;
use cgmeter_tests::wait_until;

use crate::host::churn::{check_cpu, export};

pub fn a_fault_of_every_bpf_call_is_borne_for_a_while_and_then_ends_with_a_last_export()
-> Result<()> {
    let strace = crate::lab::part("strace")?;
    let fail_bpf = |pid: u32| {
        let flags = format!("-qq -f -o /dev/null -e trace=bpf -e inject=bpf:error=EIO -p {pid}");
        Process::spawn(Command::new(&strace).args(flags.split(' ')))
    };
    // The usage of a cgroup younger than `--min-lifetime` is held back until the last export.
    let (receiver, agent) = export("--min-lifetime 1h")?;
    let cgroup = Cgroup::fresh()?;
    let steal = Steal::start()?;
    let brief_fault = fail_bpf(agent.process.pid())?;
    wait_until("the error", || Ok(agent.log().contains("reading the kernel's totals")))?;
    burn(&cgroup, 200)?;
    drop(brief_fault);
    receiver.endure(Mood::Accept, 4)?;
    ensure!(receiver.state().store.find(&cgroup.path).is_none(), "it was not held back");

    let _lasting_fault = fail_bpf(agent.process.pid())?;
    let ended = agent.wait()?;
    ensure!(ended.status.code() == Some(1), "{}", ended.status);
    ended.said_once(&["cgmeter: error: giving up", "reading the kernel's totals"])?;
    let store = &receiver.state().store;
    check_cpu(store.total(&cgroup.path, "cgmeter.cpu.time"), &cgroup, &steal, 1)?;
    store.check()
}
