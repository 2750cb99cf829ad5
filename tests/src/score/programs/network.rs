//! What lies beyond a workload's own sockets: another host, the link to it, and a DNS server.

use std::fs;
use std::net::SocketAddr;
use std::process::Command;

use anyhow::Result;

use crate::binary;
use crate::score::finish;
use crate::score::stage::{Stage, new_port, program};

/// A server in a network namespace of its own, whose sockets no agent can see.
pub struct FarHost {
    pub v4: SocketAddr,
    pub v6: SocketAddr,
    /// Our end of the link.
    link: String,
    delay_file: String,
}

/// Our end of a veth, and the addresses of the server behind it.
struct Link {
    name: String,
    v4: SocketAddr,
    v6: SocketAddr,
}

impl Stage {
    /// It replies in 1 ms.
    pub fn far_host(&mut self) -> Result<FarHost> {
        let port = new_port();
        let delay_file = self.write("delay", "1")?;
        let Link { name, v4, v6 } =
            self.start_apart("elsewhere", port, &format!("far-host {port} {delay_file}"))?;
        Ok(FarHost { v4, v6, link: name, delay_file })
    }

    /// A server that replies in 1 ms, in a network namespace of its own. As in Kubernetes, it is called at
    /// an address that is translated, which this returns.
    pub fn pod(&mut self, workload: &str) -> Result<SocketAddr> {
        let port = new_port();
        let Link { name, v4, .. } =
            self.start_apart(workload, port, &format!("answer 0.0.0.0:{port} 1"))?;
        let service = SocketAddr::from(([10, 96, 0, 1], port));
        run(&format!("{} route add {} dev {name}", program("ip")?.display(), service.ip()))?;
        let rule =
            format!("-p tcp -d {} --dport {port} -j DNAT --to-destination {v4}", service.ip());
        run(&format!("{} -t nat -A OUTPUT {rule}", program("iptables")?.display()))?;
        Ok(service)
    }

    /// Starts `load ARGS` behind a veth. It is to listen on `port`.
    fn start_apart(&mut self, workload: &str, port: u16, args: &str) -> Result<Link> {
        let args = format!("--net {} {args}", binary("load").display());
        let mut server = self.command(workload, "unshare", &args)?;
        let pid = self.spawn(&mut server)?;
        let own_namespace = fs::read_link("/proc/self/ns/net")?;
        let is_apart =
            || fs::read_link(format!("/proc/{pid}/ns/net")).is_ok_and(|its| its != own_namespace);
        self.wait_until("another namespace", is_apart)?;
        let subnet = port % 256;
        let name = format!("uplink{subnet}");
        let ip = program("ip")?.display().to_string();
        run(&format!("{ip} link add {name} type veth peer name eth0 netns {pid}"))?;
        let there = format!("nsenter --target {pid} --net {ip}");
        for (ip, link, host) in [(&ip, &*name, 1), (&there, "eth0", 7)] {
            run(&format!("{ip} address add 10.0.{subnet}.{host}/24 dev {link}"))?;
            run(&format!("{ip} address add fd00:{subnet}::{host}/64 dev {link} nodad"))?;
            run(&format!("{ip} link set {link} up"))?;
        }
        let v4 = format!("10.0.{subnet}.7:{port}").parse()?;
        Ok(Link { name, v4, v6: format!("[fd00:{subnet}::7]:{port}").parse()? })
    }

    /// dnsmasq, which every process of this run then asks. It knows `db.test`.
    pub fn dns_server(&mut self, workload: &str) -> Result<()> {
        let settings =
            self.write("resolv.conf", "nameserver 127.0.0.1\noptions timeout:1 attempts:1\n")?;
        rustix::mount::mount_bind(settings, "/etc/resolv.conf")?;
        let options = "--no-daemon --conf-file=/dev/null --no-resolv --no-hosts --bind-interfaces";
        self.start(
            workload,
            &format!("dnsmasq {options} -a 127.0.0.1 --address=/db.test/192.0.2.1"),
        )?;
        self.wait_for_port(53).map(drop)
    }
}

impl FarHost {
    pub fn set_delay(&self, ms: u32) -> Result<()> {
        Ok(fs::write(&self.delay_file, ms.to_string())?)
    }

    /// Makes the link one of 20 Mbit/s, with a queue of 40 ms.
    pub fn narrow_the_link(&self) -> Result<()> {
        let tc = program("tc")?;
        run(&format!(
            "{} qdisc add dev {} root tbf rate 20mbit burst 16k latency 40ms",
            tc.display(),
            self.link
        ))
    }
}

fn run(line: &str) -> Result<()> {
    let mut words = line.split(' ');
    finish(Command::new(words.next().unwrap_or_default()).args(words))
}
