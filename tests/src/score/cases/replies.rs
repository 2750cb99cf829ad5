//! A workload whose callers wait, while the scheduler sees it run or sleep as ever.

use rustix::process::Signal;
use serde_json::Value;

use super::{Case, Plan};
use crate::host;
use crate::score::expected::{Detail, Expected};
use crate::score::meter::Pace::{Closed, Open};
use crate::score::programs::tell;
use crate::score::stage::program;

const LOCKS: &str = "locks_and_pools";
const PEERS: &str = "slow_peers";

/// A JVM collects over and over, beside a neighbour that uses 0.03 CPUs.
pub fn full_heap() -> Case {
    let expected =
        Expected::cause("jvm", &["saturated"]).with(Detail::Words("summary", "VM Thread"));
    Case::new(expected, |stage| {
        let port = stage.java("jvm", None)?;
        stage.calls("sidecar", Open(30.0, 1), "burn 1000")?;
        let users = stage.calls("users", Open(100.0, 8), &format!("http {port} /render"))?;
        Ok(Plan::fault(users, move |_| tell(port, "/fill-the-heap")))
    })
    .fitted()
}

/// Each request comes to cost 2.4 times the CPU.
pub fn costly_deploy() -> Case {
    Case::new(Expected::cause("api", &["saturated"]), |stage| {
        let port = stage.node("api", 2.0, None)?;
        let users = stage.calls("users", Open(200.0, 16), &format!("http {port} /"))?;
        Ok(Plan::fault(users, move |_| tell(port, "/deploy")))
    })
    .fitted()
}

/// A job that outranks the server's thread is started in the server's own cgroup.
pub fn hogs_within_a_service() -> Case {
    Case::new(Expected::cause("api", &["saturated"]), |stage| {
        let users = stage.node_with_users("api", 0.4)?;
        let hogs = format!(
            "/usr/bin/nice -n -20 {} -q --cpu {}",
            program("stress-ng")?.display(),
            host::cpus()?
        );
        Ok(Plan::fault(users, move |stage| stage.start("api", &hogs)))
    })
    .fitted()
}

pub fn keys_on_a_shared_redis() -> Case {
    let expected = Expected::cause("app", &["dependency"]).culprit("redis").aggressor("scanner");
    Case::new(expected.with(Detail::Root("scanner", "saturated")), |stage| {
        let port = stage.redis("redis")?;
        stage.fill_redis(port, 500_000)?;
        let app = stage.calls("app", Open(1000.0, 4), &format!("redis {port} INCR visits"))?;
        Ok(Plan::fault(app, move |stage| {
            stage.calls("scanner", Closed(1), &format!("redis {port} KEYS session:*")).map(drop)
        }))
    })
    .told_by_its_past()
    .fitted()
}

/// A mutex comes to be held across a 5 ms call.
pub fn wide_mutex() -> Case {
    Case::new(Expected::cause("orders", &["own_lock"]), |stage| {
        let port = stage.java("orders", None)?;
        let users = stage.calls("users", Open(300.0, 16), &format!("http {port} /order"))?;
        Ok(Plan::fault(users, move |_| tell(port, "/widen-the-mutex")))
    })
    .in_group(PEERS)
    .fitted()
}

/// The same, beside a thread that calls a throttled store. No request waits for that.
pub fn mutex_beside_a_throttled_store() -> Case {
    Case::new(Expected::cause("orders", &["own_lock"]), |stage| {
        let store = stage.redis("store")?;
        stage.workload("store")?.limit_cpu(0.02)?;
        let port = stage.java("orders", Some(store))?;
        tell(port, "/start-reporting")?;
        let users = stage.calls("users", Open(300.0, 16), &format!("http {port} /order"))?;
        Ok(Plan::fault(users, move |_| tell(port, "/widen-the-mutex")))
    })
    .in_group(LOCKS)
    .fitted()
}

pub fn table_lock() -> Case {
    let expected = Expected::cause("shop", &["dependency"]).culprit("postgres");
    Case::new(expected.with(Detail::Root("postgres", "own_lock")), |stage| {
        let postgres = stage.postgres("postgres")?;
        let shop = postgres.bench(stage, "shop", 100)?;
        Ok(Plan::fault(shop, move |stage| {
            let sql = "BEGIN; LOCK TABLE pgbench_accounts; SELECT pg_sleep(600)";
            postgres.start_sql(stage, "migration", sql)
        }))
    })
    .in_group(LOCKS)
    .fitted()
}

/// Connections that are never used or closed take all of a server's workers.
pub fn leaked_connections() -> Case {
    Case::new(Expected::cause("server", &["backlog"]), |stage| {
        let port = stage.blocking_java("server")?;
        let users = stage.calls("users", Open(100.0, 8), &format!("http {port} /"))?;
        let leak =
            format!("for (let n = 0; n < 8; n++) require('net').connect({port},'127.0.0.1')");
        Ok(Plan::fault(users, move |stage| stage.start_node_script("leaker", &leak)))
    })
    .in_group(LOCKS)
    .fitted()
}

/// nginx, a Java pool and Redis, whose quota is cut.
pub fn pool_before_a_throttled_redis() -> Case {
    let expected = Expected::cause("nginx", &["dependency"]).culprit("pool").server("redis");
    Case::new(expected.with(Detail::Root("redis", "quota")), |stage| {
        let redis = stage.redis("redis")?;
        let pool = stage.java("pool", Some(redis))?;
        let nginx = stage.nginx("nginx", &[pool])?;
        let users = stage.calls("users", Open(150.0, 8), &format!("http {nginx} /lookup"))?;
        let probe = stage.probe_redis(redis)?;
        Ok(Plan::fault(users, |stage| stage.workload("redis")?.limit_cpu(0.03)).awaiting(probe))
    })
    .in_group(LOCKS)
    .fitted()
}

/// It goes from 1 to 200 ms. It is called over IPv6, and its caller over TLS.
pub fn slow_service_elsewhere() -> Case {
    let is_its_address =
        |root: &Value| root["peer"].as_str().is_some_and(|peer| peer.contains("::7]:"));
    let expected = Expected::cause("api", &["dependency"])
        .with(Detail::Member("root", is_its_address))
        .with(Detail::Words("summary", "so that server is slow"));
    Case::new(expected, |stage| {
        let far = stage.far_host()?;
        let api = stage.front("api", &format!("get http://{}/", far.v6))?;
        let users = stage.calls("users", Open(100.0, 8), &api)?;
        Ok(Plan::fault(users, move |_| far.set_delay(200)))
    })
    .in_group(PEERS)
    .fitted()
}

/// A local DNS server is throttled, and swamped by another workload.
pub fn throttled_dns() -> Case {
    let expected = Expected::cause("api", &["dependency"]).culprit("dns");
    Case::new(expected.with(Detail::Root("dns", "quota")), |stage| {
        stage.dns_server("dns")?;
        let api = stage.front("api", "resolve db.test")?;
        let users = stage.calls("users", Open(50.0, 8), &api)?;
        let flood = "const socket = require('dgram').createSocket('udp4'); \
            const query = Buffer.from('000101000001000000000000026462047465737400' + '00010001', 'hex'); \
            setInterval(() => { for (let n = 0; n < 40; n++) socket.send(query, 53, '127.0.0.1'); }, 10)";
        Ok(Plan::fault(users, |stage| {
            stage.workload("dns")?.limit_cpu(0.01)?;
            stage.start_node_script("crawler", flood)
        }))
    })
    .in_group(PEERS)
    .fitted()
}

/// It logs to a pipe, whose reader comes to take 20 ms for each line.
pub fn slow_log_reader() -> Case {
    Case::new(Expected::cause("api", &["dependency"]).culprit("shipper"), |stage| {
        let (read_end, write_end) = std::io::pipe()?;
        let ship = "const fs = require('fs'), line = Buffer.alloc(1024); \
            const timer = new Int32Array(new SharedArrayBuffer(4)); \
            while (fs.readSync(0, line)) if (fs.existsSync('slow')) Atomics.wait(timer, 0, 0, 20)";
        let mut shipper = stage.node_script("shipper", ship)?;
        stage.spawn(shipper.stdin(read_end))?;
        let api = stage.front_with("api", "log", |command| _ = command.stdout(write_end))?;
        let users = stage.calls("users", Open(150.0, 8), &api)?;
        Ok(Plan::fault(users, |stage| stage.write("slow", "").map(drop)))
    })
    .in_group(PEERS)
    .fitted()
}

/// The server behind a Unix socket is stopped.
pub fn stopped_behind_a_unix_socket() -> Case {
    let expected = Expected::cause("api", &["dependency"]).culprit("app");
    Case::new(expected.with(Detail::Root("app", "frozen")), |stage| {
        let socket = stage.file("app.socket");
        let serve =
            format!("require('http').createServer((_, reply) => reply.end()).listen('{socket}')");
        stage.start_node_script("app", &serve)?;
        stage.wait_until("the app", || std::path::Path::new(&socket).exists())?;
        let api = stage.front("api", &format!("get-unix {socket}"))?;
        let users = stage.calls("users", Open(50.0, 8), &api)?;
        Ok(Plan::fault(users, |stage| stage.workload("app")?.signal(Signal::STOP)))
    })
    .in_group(LOCKS)
    .fitted()
}

/// A pod behind a veth and a translated address is frozen.
pub fn frozen_behind_a_service_address() -> Case {
    let expected = Expected::cause("api", &["dependency"]).culprit("pod");
    Case::new(expected.with(Detail::Root("pod", "frozen")), |stage| {
        let service = stage.pod("pod")?;
        let api = stage.front("api", &format!("get http://{service}/"))?;
        let users = stage.calls("users", Open(50.0, 8), &api)?;
        Ok(Plan::fault(users, |stage| stage.workload("pod")?.set("cgroup.freeze", 1)))
    })
    .in_group(LOCKS)
    .fitted()
}

/// A backup fills the link to the host that a service calls.
pub fn full_uplink() -> Case {
    Case::new(Expected::cause("api", &["network"]).because_of("backup"), |stage| {
        let far = stage.far_host()?;
        far.narrow_the_link()?;
        let api = stage.front("api", &format!("get http://{}/", far.v4))?;
        let users = stage.calls("users", Open(100.0, 8), &api)?;
        let upload = format!(
            "const chunk = Buffer.alloc(1 << 16), send = (socket) => socket.write(chunk, () => send(socket)); \
             for (let n = 0; n < 8; n++) send(require('net').connect({}, '{}'))",
            far.v4.port(),
            far.v4.ip()
        );
        Ok(Plan::fault(users, move |stage| stage.start_node_script("backup", &upload)))
    })
    .in_group(PEERS)
    .fitted()
}
