//! Measures what it costs to sample sockets, by the kernel's account of the agent's process.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use cgmeter_tests::agent::{Agent, cgmeter};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host;
use cgmeter_tests::load::Process;

const WARM_UP: Duration = Duration::from_secs(12);
const SPAN: Duration = Duration::from_secs(60);

/// One process holds at most this many, as each pair takes one of the loopback's ports.
const SOCKETS_IN_A_PROCESS: u32 = 10_000;

/// Two agents run side by side, of which one samples no sockets. Nor does it scan stacks, so the
/// difference has that too.
pub fn cost() -> Result<()> {
    println!("The share of one CPU that sampling sockets takes, over {} s", SPAN.as_secs());
    for (sockets, callers) in [(1000, 0), (1000, 16), (1000, 500), (200_000, 16)] {
        let top = Cgroup::fresh()?;
        let mut loads = Vec::new();
        let mut idle = sockets - 2 * callers;
        while idle != 0 {
            let count = idle.min(SOCKETS_IN_A_PROCESS);
            loads.push(Process::load(&top, &format!("hold-sockets {count}"))?.ready()?);
            idle -= count;
        }
        let [server, clients] = [top.child("server")?, top.child("clients")?];
        let address = host::free_address()?;
        loads.push(Process::load(&server, &format!("answer {address} 200"))?.ready()?);
        if callers != 0 {
            loads.push(Process::load(&clients, &format!("ask {address} {callers} 600"))?);
        }
        let start =
            |flags| Agent::start(&mut cgmeter(&format!("run --exporter none -e cs{flags}")));
        let agents = [start("")?, start(" --no-closer-look")?];
        let used_s = || anyhow::Ok([agents[0].process.cpu_s()?, agents[1].process.cpu_s()?]);
        sleep(WARM_UP);
        let before_s = used_s()?;
        sleep(SPAN);
        let after_s = used_s()?;
        let [with, without] =
            [0, 1].map(|at| 100.0 * (after_s[at] - before_s[at]) / SPAN.as_secs_f64());
        let says_so = if agents[0].log().contains("sampled less often") {
            ", and it says that it is slowed"
        } else {
            ""
        };
        println!(
            "  {sockets} sockets, {callers} callers waiting: {:.3}% ({with:.3}% against {without:.3}%){says_so}",
            with - without
        );
        drop(loads);
    }
    Ok(())
}
