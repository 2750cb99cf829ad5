//! PostgreSQL with pgbench's tables, on this machine's disk.

use std::fs;
use std::os::unix::fs::chown;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::score::meter::{Call, Meter};
use crate::score::stage::{Stage, new_port, program};

/// The server refuses to run as root.
const NOBODY: u32 = 65534;

pub struct Postgres {
    programs: String,
    port: u16,
}

impl Stage {
    pub fn postgres(&mut self, workload: &str) -> Result<Postgres> {
        // The lab's folder may be closed to other users.
        let root = self.file("postgresql");
        fs::create_dir(&root)?;
        rustix::mount::mount_bind(program("postgresql")?, &root)?;
        let programs = format!("{root}/usr/lib/postgresql/15/bin");
        let data = self.file_on_disk("data");
        fs::create_dir(&data)?;
        chown(&data, Some(NOBODY), Some(NOBODY))?;

        let port = new_port();
        let as_nobody = format!("--reuid={NOBODY} --regid={NOBODY} --clear-groups {programs}");
        let create = format!("{as_nobody}/initdb --no-sync -A trust -U postgres -D {data}");
        let mut create = self.command(workload, "setpriv", &create)?;
        self.run_to_its_end(&mut create)?;
        let settings = "-c unix_socket_directories= -c dynamic_shared_memory_type=sysv -c jit=off";
        let serve = format!("{as_nobody}/postgres -D {data} -h 127.0.0.1 -p {port} {settings}");
        let mut serve = self.command(workload, "setpriv", &serve)?;
        self.spawn(&mut serve)?;

        let postgres = Postgres { programs, port };
        let mut is_ready = postgres.client(self, workload, "pg_isready", "")?;
        self.wait_until("PostgreSQL", || is_ready.status().is_ok_and(|status| status.success()))?;
        let mut fill = postgres.client(self, workload, "pgbench", "-i -q")?;
        self.run_to_its_end(&mut fill)?;
        Ok(postgres)
    }

    fn run_to_its_end(&self, command: &mut Command) -> Result<()> {
        let status = command.status()?;
        ensure!(status.success(), "{command:?}: {}", fs::read_to_string(self.file("errors"))?);
        Ok(())
    }
}

impl Postgres {
    /// An open loop of short transactions that write. They leave out the one row that all would lock.
    pub fn bench(&self, stage: &mut Stage, workload: &str, per_s: u32) -> Result<Meter> {
        let log = stage.file("pgbench");
        let args = format!("-n -N -c 8 -R {per_s} -T 1000000 --log --log-prefix {log}");
        let mut command = self.client(stage, workload, "pgbench", &args)?;
        let pid = stage.spawn(&mut command)?;
        Ok(Meter::new(format!("{log}.{pid}"), parse_transaction))
    }

    /// Starts statements that do not end.
    pub fn start_sql(&self, stage: &mut Stage, workload: &str, sql: &str) -> Result<()> {
        let mut command = self.client(stage, workload, "psql", "-c")?;
        stage.spawn(command.arg(sql)).map(drop)
    }

    fn client(&self, stage: &mut Stage, workload: &str, name: &str, args: &str) -> Result<Command> {
        let args = format!("-h 127.0.0.1 -p {} -U postgres {args}", self.port);
        let mut command = stage.command(workload, format!("{}/{name}", self.programs), &args)?;
        command.env("PGDATABASE", "postgres");
        Ok(command)
    }
}

fn parse_transaction(line: &str) -> Option<Call> {
    let words = Vec::from_iter(line.split(' '));
    let [_client, _number, took_us, _script, end_s, end_us, ..] = words[..] else { return None };
    let end_unix_s = end_s.parse::<f64>().ok()? + end_us.parse::<f64>().ok()? / 1e6;
    Some(Call { end_unix_s, seconds: took_us.parse::<f64>().ok().map(|us| us / 1e6) })
}
