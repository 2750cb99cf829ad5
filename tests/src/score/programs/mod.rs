//! The real programs that cases are staged with. Each starts in the workload that it is given, and a
//! server returns its port once it listens.

mod network;
mod postgres;

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Result, ensure};

use super::meter::{Meter, Pace};
use super::stage::{Stage, new_port, program};
use crate::{PATIENCE, host};

/// A Redis command that takes the server about half a millisecond.
pub const SLOW_COMMAND: &str = r#"EVAL "for i=1,100000 do end return 1" 0"#;

impl Stage {
    pub fn redis(&mut self, workload: &str) -> Result<u16> {
        let port = new_port();
        // Debian's `redis-tools` has the server under another name, and starts no daemon.
        let args = format!("--bind 127.0.0.1 --port {port} --save");
        let mut command = self.command(workload, program("redis-check-rdb")?, &args)?;
        self.spawn(command.arg("").arg0("redis-server"))?;
        self.wait_for_port(port)
    }

    /// Redis, and a light load on it from a workload of its own.
    pub fn redis_with_client(&mut self, server: &str, client: &str) -> Result<Meter> {
        let port = self.redis(server)?;
        self.calls(client, Pace::Open(100.0, 2), &format!("redis {port} INCR visits"))
    }

    pub fn fill_redis(&mut self, port: u16, keys: u32) -> Result<()> {
        let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        write!(server, "EVAL \"for i=1,{keys} do redis.call('SET','user:'..i,i) end\" 0\r\n")?;
        Ok(server.read_exact(&mut [0])?)
    }

    /// Measures Redis as one more caller sees it.
    pub fn probe_redis(&mut self, port: u16) -> Result<Meter> {
        self.calls("probe", Pace::Open(20.0, 2), &format!("redis {port} PING"))
    }

    /// `api.js`, which uses this much CPU for each request, and then calls Redis if it has one.
    pub fn node(&mut self, workload: &str, cpu_ms: f64, redis: Option<u16>) -> Result<u16> {
        let port = new_port();
        let line = self.node_line(port, cpu_ms, redis)?;
        self.start(workload, &line)?;
        self.wait_for_port(port)
    }

    /// The same, started again a second after each end. It misbehaves as `api.js` describes.
    pub fn supervised_node(&mut self, workload: &str, cpu_ms: f64) -> Result<u16> {
        let port = new_port();
        let line = self.node_line(port, cpu_ms, None)?;
        self.start_script(workload, &format!("while :; do {line} --fallible; sleep 1; done"))?;
        self.wait_for_port(port)
    }

    /// Node, and an open loop on it that needs this many CPUs, from a workload of its own.
    pub fn node_with_users(&mut self, server: &str, cpus: f64) -> Result<Meter> {
        let cpu_ms = 5.0;
        let port = self.node(server, cpu_ms, None)?;
        let users = format!("users-of-{}", server.replace('/', "-"));
        self.calls(&users, Pace::Open(1e3 * cpus / cpu_ms, 8), &format!("http {port} /"))
    }

    fn node_line(&self, port: u16, cpu_ms: f64, redis: Option<u16>) -> Result<String> {
        let script = self.write("api.js", include_str!("api.js"))?;
        let node = program("node")?;
        Ok(format!("{} {script} {port} {cpu_ms} {}", node.display(), redis.unwrap_or(0)))
    }

    /// `front.js`, which takes this step for each request. Returns the call with which to load it.
    pub fn front(&mut self, workload: &str, step: &str) -> Result<String> {
        self.front_with(workload, step, |_| ())
    }

    pub fn front_with(
        &mut self,
        workload: &str,
        step: &str,
        prepare: impl FnOnce(&mut Command),
    ) -> Result<String> {
        let port = new_port();
        let made = rcgen::generate_simple_self_signed([Ipv4Addr::LOCALHOST.to_string()])?;
        let key = self.write("key.pem", made.signing_key.serialize_pem())?;
        let certificate = self.write("certificate.pem", made.cert.pem())?;
        let script = self.write("front.js", include_str!("front.js"))?;
        let args = format!("{script} {port} {key} {certificate} {step}");
        let mut command = self.command(workload, program("node")?, &args)?;
        prepare(&mut command);
        self.spawn(&mut command)?;
        Ok(format!("https {} {certificate}", self.wait_for_port(port)?))
    }

    /// The server of `quiet.js`. It takes the next two ports too.
    pub fn quiet_server(&mut self, workload: &str) -> Result<u16> {
        let [port, ..] = [(); 3].map(|()| new_port());
        let script = self.write("quiet.js", include_str!("quiet.js"))?;
        self.start(workload, &format!("node {script} serve {port}"))?;
        self.wait_for_port(port)
    }

    /// One of its clients, in a workload that is named for the kind.
    pub fn quiet_client(&mut self, kind: &str, port: u16) -> Result<()> {
        let script = self.write(&format!("{kind}.js"), include_str!("quiet.js"))?;
        self.start(kind, &format!("node {script} {kind} {port}"))
    }

    pub fn node_script(&mut self, workload: &str, script: &str) -> Result<Command> {
        let mut command = self.command(workload, program("node")?, "-e")?;
        command.arg(script);
        Ok(command)
    }

    pub fn start_node_script(&mut self, workload: &str, script: &str) -> Result<()> {
        let mut command = self.node_script(workload, script)?;
        self.spawn(&mut command).map(drop)
    }

    /// `Service.java`, with a pool of eight threads.
    pub fn java(&mut self, workload: &str, redis: Option<u16>) -> Result<u16> {
        let source = self.write("Service.java", include_str!("Service.java"))?;
        self.start_java(workload, &source, redis)
    }

    pub fn blocking_java(&mut self, workload: &str) -> Result<u16> {
        let source = self.write("Blocking.java", include_str!("Blocking.java"))?;
        self.start_java(workload, &source, None)
    }

    fn start_java(&mut self, workload: &str, source: &str, redis: Option<u16>) -> Result<u16> {
        let port = new_port();
        // With only the quick compiler, it is warm within a second.
        let options = "-Xms256m -Xmx256m -XX:+UseSerialGC -XX:TieredStopAtLevel=1 -XX:-UsePerfData \
                       -Dsun.net.httpserver.nodelay=true";
        self.start(workload, &format!("java {options} {source} {port} {}", redis.unwrap_or(0)))?;
        self.wait_for_port(port)
    }

    /// A proxy that keeps its connections to the servers at these ports.
    pub fn nginx(&mut self, workload: &str, upstreams: &[u16]) -> Result<u16> {
        let port = new_port();
        let servers = upstreams.iter().map(|port| format!("server 127.0.0.1:{port};"));
        let config = include_str!("nginx.conf")
            .replace("SERVERS", &String::from_iter(servers))
            .replace("PORT", &port.to_string());
        let config = self.write("nginx.conf", config)?;
        self.start(workload, &format!("nginx -e stderr -p {} -c {config}", self.file("")))?;
        self.wait_for_port(port)
    }

    /// A writer of so many lines a second, and `cat` as their reader.
    pub fn log_pipe(&mut self, writer: &str, reader: &str, lines_per_s: f64) -> Result<Meter> {
        let (read_end, write_end) = std::io::pipe()?;
        let mut cat = self.command(reader, "cat", "")?;
        self.spawn(cat.stdin(read_end))?;
        self.calls_with(writer, Pace::Open(lines_per_s, 1), "print", |command| {
            command.stdout(write_end);
        })
    }

    /// Two busy processes for each CPU.
    pub fn fill_the_cpus(&mut self, workload: &str) -> Result<()> {
        self.start(workload, &format!("stress-ng -q --cpu {}", 2 * host::cpus()?))
    }

    /// A file that does not compress.
    pub fn random_file(&self, name: &str, bytes: usize) -> Result<String> {
        let mut contents = vec![0; bytes];
        fastrand::fill(&mut contents);
        self.write(name, contents)
    }
}

/// Gets one path from a staged server, to make it misbehave.
pub fn tell(port: u16, path: &str) -> Result<()> {
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    server.set_read_timeout(Some(PATIENCE))?;
    write!(server, "GET {path} HTTP/1.0\r\n\r\n")?;
    let mut status = [0; "HTTP/1.1 200".len()];
    server.read_exact(&mut status)?;
    ensure!(status.ends_with(b"200"), "the server refused {path}");
    Ok(())
}
