//! A flood of packets, in a guest.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use rustix::net::{self, AddressFamily, SocketType};

use super::{agent, expect_no_culprit, run, shell, why};
use crate::agent::Agent;
use crate::cgroup::Cgroup;
use crate::load::{Process, pin};
use crate::{close, host};

/// Each gets a copy of every datagram. With one, an emulated sender is too slow to keep a CPU busy.
const LISTENERS: usize = 24;

/// The sender runs on CPU 0, in a network namespace of its own. RPS has CPU 1 receive.
pub fn udp_flood() -> Result<()> {
    host::require_guest()?;
    let victim = Cgroup::fresh()?;
    let sender = Cgroup::fresh()?;
    let _victim = run(&victim, "spin --cpu 1")?;
    expect_no_culprit(&victim)?.is("none", None)?;

    shell(
        "ip link add flooded type veth && ip addr add 10.0.0.1/24 dev flooded && ip link set flooded up",
    )?;
    host::reconfigure("/sys/class/net/flooded/queues/rx-0/rps_cpus", "2")?;
    let _sockets = (0..LISTENERS).map(|_| listener()).collect::<Result<Vec<_>>>()?;
    let flood = Process::load(&sender, "flood --cpu 0")?.ready()?;
    shell(&format!("ip link set veth0 netns {}", flood.pid()))?;
    sender.wait_for_cpu(1.0)?;
    why(&victim)?.is("interrupts", None)?.says("/summary", "the NET_RX softirq on CPU 1")?;

    // Whatever else ran on CPU 1, this test and the agent included, would rightly get a share of its interrupts.
    let measure = || {
        pin(None, 0)?;
        flood.freeze()?;
        // The agent takes a single reading, since it ignores any in which interrupts took under 5%.
        let stat = Agent::start(&mut agent("stat --format json --interval 1h"))?;
        let before_s = host::interrupt_s_on(1)?;
        flood.signal(rustix::process::Signal::CONT)?;
        // Polling would take the sender's CPU.
        std::thread::sleep(std::time::Duration::from_secs(4));
        flood.freeze()?;
        let expected_s = host::interrupt_s_on(1)? - before_s;
        close(
            "interrupts",
            stat.stop()?.rows()?.of(&victim.path).stall_s("interrupts"),
            expected_s,
            10.0,
        )
    };
    std::thread::scope(|scope| scope.spawn(measure).join()).ok().context("it panicked")??;
    shell("ip link del flooded")
}

fn listener() -> Result<OwnedFd> {
    let socket = net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    net::sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 7))?;
    Ok(socket)
}
