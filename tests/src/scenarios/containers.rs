//! Real cgroups laid out as a kubelet would, and hosts whose cgroups are hard to find.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::hosts::shell;
use crate::agent::{Agent, Rows, cgmeter, output};
use crate::cgroup::Cgroup;
use crate::host::Steal;
use crate::load::Process;
use crate::receiver::{Protocol, Receiver};
use crate::{binary, close_or_above, wait_until};

const WEB: &str = "0f2e4d6c-8a1b-4c3d-9e5f-7a6b5c4d3e2f";
/// A static pod's cgroup has the hash of its manifest for a UID.
const ETCD: &str = "5a4b3c2d1e0f5a4b3c2d1e0f5a4b3c2d";

/// Both cgroup drivers at once, under each `--group-by`.
pub fn kubernetes_layout() -> Result<()> {
    let top = Cgroup::fresh()?;
    let root = tempfile::tempdir()?;
    let logs = root.path().join("var/log");
    let [app_id, proxy_id, pause_id, etcd_id] = ["a", "b", "c", "d"].map(|digit| digit.repeat(64));
    let kubepods = top.child("kubepods")?;
    let etcd_pod = kubepods.child(format!("pod{ETCD}"))?;
    let etcd = etcd_pod.child(&etcd_id)?;
    log_for(&logs, ["kube-system", "etcd-n1", ETCD], ("etcd", &etcd_id))?;

    let flags =
        format!("--interval 100ms --host-root {} --include {}", root.path().display(), top.path);
    // Only the sandbox, which gets no link to a log, could ever reach the end of this `--name-wait`.
    let start = |level| Agent::stat(&format!("{flags} --name-wait 1h --group-by {level}"));
    let by_workload = start("workload")?;
    let by_cgroup = start("cgroup")?;
    let by_pod = start("pod")?;
    let receiver = Receiver::start(Protocol::Http)?;
    let run = format!("run {flags} --name-wait 1h --node-name n1 {}", receiver.flags());
    let exporter = Agent::start(&mut cgmeter(&run))?;
    let steal = Steal::start()?;

    let slice = top.child("kubepods.slice")?;
    let class = slice.child("kubepods-burstable.slice")?;
    let web = class.child(format!("kubepods-burstable-pod{}.slice", WEB.replace('-', "_")))?;
    let container = |id| web.child(format!("cri-containerd-{id}.scope"));
    let app = container(&app_id)?;
    let proxy = container(&proxy_id)?;
    let pause = container(&pause_id)?;
    let worker = app.child("worker")?;
    for cgroup in [&etcd, &worker, &proxy, &pause] {
        burn(cgroup, 150_000)?;
    }
    let worker_path = worker.path.clone();
    let worker_s = worker.cpu_s()?;
    drop(worker);
    burn(&app, 150_000)?;
    // The kubelet is late, and intervals pass in which only etcd has its names.
    wait_until("etcd's row", || Ok(by_workload.rows()?.of(&etcd.path).cpu_s() > 0.0))?;
    log_for(&logs, ["shop", "web-0", WEB], ("app", &app_id))?;
    log_for(&logs, ["shop", "web-0", WEB], ("side-car", &proxy_id))?;
    receiver.wait_until("the names", |store| store.find(&proxy.path).is_some())?;

    let rows =
        |agent: Agent| agent.stop()?.rows().map(|all| all.filter(|row| row.cgroup.is_some()));
    let check = |rows: Rows, expected: &[(&str, &str, f64)]| {
        let found: BTreeSet<_> =
            rows.0.iter().map(|row| (row.cgroup.as_deref(), &*row.name)).collect();
        let wanted = expected.iter().map(|(path, name, _)| (Some(*path), *name)).collect();
        ensure!(found == wanted, "{found:#?}");
        for (path, name, cpu_s) in expected {
            // A process is counted to its last switch, and by `cpu.stat` only to its exit.
            close_or_above(name, rows.of(path).cpu_s(), *cpu_s, 3.0, steal.seconds()?)?;
        }
        Ok(())
    };
    let others = [
        (&*etcd.path, "etcd-n1/etcd", etcd.cpu_s()?),
        (&*proxy.path, "web-0/side-car", proxy.cpu_s()?),
        (&*pause.path, "web-0/cccccccccccc", pause.cpu_s()?),
    ];
    let whole = [(&*app.path, "web-0/app", app.cpu_s()?)];
    check(rows(by_workload)?, &[&others[..], &whole].concat())?;
    let parts =
        [(&*app.path, "web-0/app", app.cpu_s()? - worker_s), (&worker_path, "web-0/app", worker_s)];
    check(rows(by_cgroup)?, &[&others[..], &parts].concat())?;
    let pods = [(&*web.path, "web-0", web.cpu_s()?), (&etcd_pod.path, "etcd-n1", etcd.cpu_s()?)];
    check(rows(by_pod)?, &pods)?;

    exporter.stop()?;
    let store = &receiver.state().store;
    store.check()?;
    for (cgroup, key, value) in [
        (&app, "container.id", &*app_id),
        (&app, "container.runtime.name", "containerd"),
        (&app, "k8s.container.name", "app"),
        (&app, "k8s.pod.name", "web-0"),
        (&app, "k8s.pod.uid", WEB),
        (&app, "k8s.namespace.name", "shop"),
        (&app, "k8s.node.name", "n1"),
        (&app, "cgmeter.pod.qos", "burstable"),
        (&etcd, "k8s.namespace.name", "kube-system"),
        (&etcd, "k8s.pod.uid", ""),
        (&etcd, "cgmeter.pod.qos", "guaranteed"),
    ] {
        let found = store.find(&cgroup.path).context("not exported")?.get(key);
        ensure!(found == value, "{key} of {} is `{found}`", cgroup.path);
    }
    Ok(())
}

/// One socket is missing, and two accept connections and never answer.
pub fn dead_runtimes() -> Result<()> {
    let top = Cgroup::fresh()?;
    let dir = tempfile::tempdir()?;
    let _listeners = ["docker", "cri"].map(|name| UnixListener::bind(dir.path().join(name)));
    let container = top.child(format!("docker-{}.scope", "e".repeat(64)))?;
    let service = top.child("plain.service")?;
    let sockets = "--docker-socket DIR/missing --docker-socket DIR/docker --cri-socket DIR/cri";
    let sockets = sockets.replace("DIR", &dir.path().to_string_lossy());
    let start = |wait| Agent::stat(&format!("--interval 100ms {sockets} --name-wait {wait}"));
    let patient = start("1h")?;
    let hasty = start("2s")?;
    let steal = Steal::start()?;

    burn(&container, 150_000)?;
    burn(&service, 1000)?;
    wait_until("the service's row", || Ok(patient.rows()?.of(&service.path).cpu_s() > 0.0))?;
    ensure!(patient.rows()?.of(&container.path).0.is_empty(), "it did not wait for names");

    wait_until("three warnings", || Ok(hasty.log().matches("no names from").count() >= 3))?;
    wait_until("the container's row", || Ok(hasty.rows()?.of(&container.path).cpu_s() > 0.0))?;
    let finished = hasty.stop()?;
    finished.said_once(&["/missing", "No such file"])?;
    finished.said_once(&["/docker", "no answer"])?;
    finished.said_once(&["/cri", "no answer"])?;
    let rows = finished.rows()?.of(&container.path);
    ensure!(rows.0.iter().all(|row| row.name == "eeeeeeeeeeee"), "{:?}", rows.0);
    close_or_above("cpu_s", rows.cpu_s(), container.cpu_s()?, 3.0, steal.seconds()?)
}

pub fn private_cgroup_namespace() -> Result<()> {
    let cgroup = Cgroup::fresh()?;
    let hosts = tempfile::tempdir()?;
    let contained = |prepare: &str| {
        let script = format!(
            "mount --make-rprivate / && {prepare} && mount -t tmpfs none /sys/fs/cgroup && \
             mount -t cgroup2 none /sys/fs/cgroup && exec \"$0\" stat --format json --duration 100ms"
        );
        let procs = File::options().write(true).open(cgroup.dir.join("cgroup.procs"))?;
        let enter = move || {
            (&procs).write_all(b"0")?;
            // SAFETY: neither flag takes anything away from under Rust.
            let failed = unsafe { libc::unshare(libc::CLONE_NEWCGROUP | libc::CLONE_NEWNS) } != 0;
            if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
        };
        let mut command = Command::new("sh");
        // SAFETY: the closure makes two system calls and does not allocate.
        unsafe { command.args(["-c", &script]).arg(binary("cgmeter")).pre_exec(enter) };
        output(&mut command)
    };
    contained("true")?.refused(1, &["private cgroup namespace", "--cgroupns=host", "-v /sys"])?;

    let bind = format!("mount --rbind /sys/fs/cgroup {}", hosts.path().display());
    let rows = contained(&bind)?.succeeded()?.rows()?;
    ensure!(rows.of(&cgroup.path).cpu_s() > 0.0, "it does not see itself where the host does");
    Ok(())
}

/// Leaves the guest with v1 alone, so it must be the last scenario there.
pub fn cgroup_v1() -> Result<()> {
    shell(
        "umount /sys/fs/cgroup && mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup && \
         mkdir cpu memory unified && mount -t cgroup -o memory none memory && \
         mount -t cgroup -o cpu,cpuacct none cpu",
    )?;
    let make = |hierarchy: &str, path: String| {
        let dir = format!("/sys/fs/cgroup/{hierarchy}{path}").into();
        fs::create_dir_all(&dir).map(|()| Cgroup { dir, path, v1_twin: None })
    };
    let cpu_s = |cgroup: &Cgroup| {
        let usage = fs::read_to_string(cgroup.dir.join("cpuacct.usage"))?;
        anyhow::Ok(usage.trim().parse::<f64>()? / 1e9)
    };
    let follows = |flags: &str, expected: &str| {
        let report = output(&mut cgmeter(&format!("doctor {flags}")))?.succeeded()?.stdout;
        ensure!(report.contains(expected), "expected {expected} in:\n{report}");
        Ok(())
    };
    let [old, new] = ["a", "b"].map(|digit| format!("/docker/{}", digit.repeat(64)));
    let old = make("cpu", old)?;
    let agent = Agent::stat("--interval 200ms")?;
    let steal = Steal::start()?;
    // Each hierarchy numbers its cgroups from 1, so these share ids with the containers.
    let decoys = (0..8).map(|number| make("memory", format!("/decoy-{number}")));
    let decoys = decoys.collect::<io::Result<Vec<_>>>()?;
    let new = make("cpu", new)?;
    drop(decoys);
    burn(&old, 1_000_000)?;
    burn(&new.child("init")?, 1_000_000)?;
    let expected = [(old.path.clone(), cpu_s(&old)?), (new.path.clone(), cpu_s(&new)?)];
    drop(new);
    let rows = agent.stop()?.rows()?;
    for (path, cpu_s) in expected {
        let rows = rows.of(&path).of_kind("container");
        close_or_above("v1 cpu_s", rows.cpu_s(), cpu_s, 3.0, steal.seconds()?)?;
    }
    ensure!(!rows.0.iter().any(|row| row.name.contains("decoy")), "hierarchies were mixed up");
    super::replies::check_waits_below(&make("cpu", "/replies".into())?)?;

    // A hybrid host follows cgroup2, unless it is told not to or a container is only in v1.
    shell("mount -t cgroup2 none /sys/fs/cgroup/unified")?;
    follows("", "cgroup2 at /sys/fs/cgroup/unified")?;
    follows("--cgroup-root /sys/fs/cgroup/cpu", "cgroup v1 (cpu)")?;
    let _running = Process::load(&old, "hoard 0")?;
    follows("--cgroup-root /sys/fs/cgroup", "cgroup v1 (cpu)")?;
    let _in_both = make("unified", old.path.clone())?;
    follows("", "cgroup2 at")?;
    let memory = output(&mut cgmeter("stat --cgroup-root /sys/fs/cgroup/memory"))?;
    memory.refused(1, &["/sys/fs/cgroup/memory", "cpu, cpuacct or perf_event"])
}

/// Uses CPU time in a thread that is born in `cgroup`. A task that is moved there is
/// charged to its old cgroup until the agent gets to run, which a busy machine delays.
pub fn burn(cgroup: &Cgroup, us: u32) -> Result<()> {
    Process::load(cgroup, &format!("waves 1 1 {us}"))?.finish()?;
    Ok(())
}

/// Makes the log folder and link that the kubelet would. `pod` is a namespace, a name and a UID,
/// and `container` is a name and an id.
pub fn log_for(logs: &Path, pod: [&str; 3], container: (&str, &str)) -> Result<()> {
    let [namespace, name, _] = pod;
    let (container, id) = container;
    let dir = logs.join("pods").join(pod.join("_")).join(container);
    fs::create_dir_all(&dir)?;
    fs::create_dir_all(logs.join("containers"))?;
    let link = logs.join(format!("containers/{name}_{namespace}_{container}-{id}.log"));
    Ok(symlink(dir.join("0.log"), link)?)
}

/// Prints two pages of `/metrics` and every OTLP request in hexadecimal, so that what a
/// guest with a PMU has measured can reach back ends outside it.
pub fn record_exports() -> Result<()> {
    let record = |tag: &str, bytes: &[u8]| {
        println!("{tag} {}", bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>());
    };
    let listener = TcpListener::bind("127.0.0.1:4318")?;
    let top = Cgroup::fresh()?;
    let flags = "--otlp-endpoint http://127.0.0.1:4318 --listen 127.0.0.1:9464";
    let service = top.child("loop.service")?;
    let run = format!("run --interval 300ms --node-name guest --include {} {flags}", top.path);
    let _agent = Agent::start(&mut cgmeter(&run))?;
    let _load = Process::load(&service, "spin --sleep-us 20000")?;
    for (number, stream) in (1..=6).zip(listener.incoming()) {
        let mut stream = BufReader::new(stream?);
        let head: Vec<_> = stream
            .by_ref()
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.context("no length")?.parse()?];
        stream.read_exact(&mut body)?;
        stream.into_inner().write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n")?;
        record("pushed", &body);
        if number % 3 == 0 {
            let wget = Command::new("wget").args(["-qO-", "127.0.0.1:9464/metrics"]).output()?;
            record("scraped", &wget.stdout);
        }
    }
    Ok(())
}
