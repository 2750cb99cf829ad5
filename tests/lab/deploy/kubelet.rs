//! The chart's pod under a real kubelet, on a node that has only IPv6.

use std::fs::{self, File};

use anyhow::{Context, Result, ensure};
use cgmeter_tests::host::{self, Steal};
use cgmeter_tests::load::Process;
use cgmeter_tests::receiver::{Protocol, Receiver, Resource, Store};
use cgmeter_tests::{wait_for, wait_until};
use serde_json::{Value, json};

use super::cluster::{
    AGENT_IMAGE, CERTIFICATE, SERVER, api, build_image, create, helm, start_api_server,
};
use crate::host::node::{Node, shell, stdout};
use crate::lab;
use crate::lab::runtimes::{Containerd, IMAGE, Podman};

const NODE_IP: &str = "fd00::10";

/// The sysctls that a kubelet would set. Bind mounts show it these values, and the host's stay.
const SYSCTLS: [(&str, u32); 6] = [
    ("vm/overcommit_memory", 1),
    ("vm/panic_on_oom", 0),
    ("kernel/panic", 10),
    ("kernel/panic_on_oops", 1),
    ("kernel/keys/root_maxkeys", 1_000_000),
    ("kernel/keys/root_maxbytes", 25_000_000),
];

pub fn a_culprit_that_restarts_is_named_by_namespace_and_pod() -> Result<()> {
    Node::isolate(|node| {
        let _api_server = start_api_server(node)?;
        let containerd = Containerd::start(node)?;
        let podman = Podman::new(node)?;
        build_image(&podman)?;
        containerd.import(node, &podman, AGENT_IMAGE)?;
        let _kubelet = start_kubelet(node)?;
        let log = || shell("tail -n 30 /var/log/kubelet /var/log/pods/default_*/*/*.log || true");
        check_blame(node).with_context(|| log().unwrap_or_default())
    })
}

fn check_blame(node: &Node) -> Result<()> {
    let receiver = Receiver::listen(Protocol::Http, format!("[{NODE_IP}]:0").parse()?, None)?;
    stdout(&mut helm(&format!(
        "install agent CHART --set image.repository=localhost/cgmeter,serviceAccount.create=true \
         --set config.interval=500ms,otlp.endpoint=http://$(NODE_IP):{}",
        receiver.address.port()
    ))?)?;
    // No controller runs here to make the DaemonSet's pod.
    let mut daemon_set = api("/apis/apps/v1/namespaces/default/daemonsets/agent-cgmeter")?;
    run_pod("default", "agent", daemon_set["spec"]["template"]["spec"].take())?;
    let cpu = host::last_cpu()?;
    let steal = Steal::start()?;
    run_load("shop", "web", &format!("spin --cpu {cpu}"))?;
    let uid = run_load("batch", "etl", &format!("burn 2000000 --cpu {cpu}"))?;

    let has_run_twice = |store: &Store| {
        containers(store, "etl").filter(|container| container.has_ended()).count() >= 2
    };
    receiver.wait_until("the job to run twice", has_run_twice)?;
    let store = &receiver.state().store;
    let web = containers(store, "web").next().context("web was not exported")?;
    ensure!(web.get("k8s.namespace.name") == "shop" && web.get("k8s.node.name") == "n1");
    // Whenever the job ran, `web` was waiting behind it.
    let blamed_s = web.total("cgmeter.sched.blame.time{workload}{batch}{etl/app}");
    let used_s = node.cpu_s(&format!("{}/kubepods/besteffort/pod{uid}", node.top.path))?;
    println!("shop/web waited {blamed_s:.3} s behind batch/etl, whose pod used {used_s:.3} s");
    // The job burned 2 s in each of its two runs.
    let burned_s = 2.0 * 2.0;
    // Steal is part of a wait, and not of the CPU time of the job that held the CPU.
    let held_s = used_s + steal.reported_s()?;
    ensure!((0.95 * burned_s..1.05 * held_s).contains(&blamed_s), "{:?}", web.series.keys());
    store.check()
}

fn containers<'a>(store: &'a Store, pod: &'a str) -> impl Iterator<Item = &'a Resource> {
    store.resources.values().filter(move |resource| {
        resource.get("k8s.pod.name") == pod && resource.get("k8s.container.name") == "app"
    })
}

/// Runs `load ARGS` in a pod in a new namespace, and returns the pod's UID.
fn run_load(namespace: &str, name: &str, args: &str) -> Result<String> {
    create("/api/v1/namespaces", &json!({"metadata": {"name": namespace}}))?;
    let account = json!({"metadata": {"name": "default"}, "automountServiceAccountToken": false});
    create(&format!("/api/v1/namespaces/{namespace}/serviceaccounts"), &account)?;
    let mut command = vec!["/load"];
    command.extend(args.split(' '));
    let container = json!({"name": "app", "image": IMAGE, "command": command});
    run_pod(namespace, name, json!({"containers": [container], "enableServiceLinks": false}))
}

/// Creates a pod, and returns its UID once it has been ready. The pod is in the node's network,
/// which needs no CNI.
fn run_pod(namespace: &str, name: &str, mut spec: Value) -> Result<String> {
    spec["nodeName"] = "n1".into();
    spec["hostNetwork"] = true.into();
    let pods = format!("/api/v1/namespaces/{namespace}/pods");
    create(&pods, &json!({"metadata": {"name": name}, "spec": spec}))?;
    wait_for(&format!("{name} to be ready"), || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        let pod = api(&format!("{pods}/{name}"))?;
        let status = &pod["status"]["containerStatuses"][0];
        let has_been_ready =
            status["ready"] == true || status["lastState"]["terminated"]["exitCode"] == 0;
        if !has_been_ready {
            return Ok(None);
        }
        Ok(pod["metadata"]["uid"].as_str().map(str::to_owned))
    })
}

/// Starts a kubelet that can change no sysctl, and has its cgroups below the node's.
fn start_kubelet(node: &Node) -> Result<Process> {
    lab::part("ip")?;
    shell(&format!("ip address add {NODE_IP} dev lo && mount -o bind,ro /proc/sys /proc/sys"))?;
    for (number, (name, value)) in SYSCTLS.into_iter().enumerate() {
        fs::write(format!("/run/sysctl-{number}"), format!("{value}\n"))?;
        shell(&format!("mount --bind /run/sysctl-{number} /proc/sys/{name}"))?;
    }
    for hierarchy in fs::read_dir("/sys/fs/cgroup")?.flatten().map(|entry| entry.path()) {
        let is_cgroup_v1 = hierarchy.join("release_agent").exists();
        if is_cgroup_v1 {
            fs::create_dir_all(hierarchy.join(&node.top.path[1..]))?;
        }
    }
    let settings = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": format!("unix://{}", Containerd::SOCKET),
        "cgroupRoot": node.top.path,
        "protectKernelDefaults": true,
        "makeIPTablesUtilChains": false,
        "failSwapOn": false,
        "evictionHard": {},
        "volumePluginDir": "/var/lib/volume-plugins",
        "enableServer": false,
        "authentication": {"webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
    });
    let access = json!({
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": SERVER, "certificate-authority": CERTIFICATE}}],
        "users": [{"name": "test", "user": {"token": "test"}}],
    });
    fs::write("/run/kubelet.json", settings.to_string())?;
    fs::write("/run/kubeconfig", access.to_string())?;
    let mut command = node.command(lab::part("kubelet")?)?;
    command.args(["--config=/run/kubelet.json", "--kubeconfig=/run/kubeconfig"]);
    command.args(["--hostname-override=n1", "--node-ip", NODE_IP]);
    let kubelet = Process::spawn(command.stderr(File::create("/var/log/kubelet")?))?;
    wait_until("the node to register", || Ok(api("/api/v1/nodes/n1").is_ok()))
        .with_context(|| fs::read_to_string("/var/log/kubelet").unwrap_or_default())?;
    Ok(kubelet)
}
