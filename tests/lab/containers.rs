//! Real containers, named through their runtimes' real sockets.

use std::fs;

use anyhow::{Context, Result, ensure};
use cgmeter_tests::agent::{Agent, Rows};
use cgmeter_tests::host::Steal;
use cgmeter_tests::receiver::{Resource, Store};
use cgmeter_tests::{close_or_above, wait_until};
use rustix::process::Signal;

use crate::host::churn::export;
use crate::host::containers::check_names;
use crate::host::node::{Node, stdout};
use crate::lab::runtimes::{Containerd, IMAGE, Podman, TOLERANCE_PERCENT};

const CPU_TIME: &str = "cgmeter.cpu.time";

/// The wait for names is long, so that no test here depends on how soon a runtime answers.
const FLAGS: &str = "--interval 100ms --name-wait 1m --container-label team";

const IMAGE_ATTRIBUTES: [(&str, &str); 2] =
    [("container.image.name", "registry.test:5000/load"), ("container.image.tags", r#"["1.2"]"#)];

/// Checks the CPU time of a container that ran `load burn 200000` and is gone.
fn check_brief(rows: &Rows, path: &str, steal: &Steal) -> Result<()> {
    const BURNED_S: f64 = 0.2;
    /// The most CPU time that runc takes to start a container.
    const RUNC_S: f64 = 0.2;
    let cpu_s = rows.of(path).cpu_s();
    close_or_above("a brief container", cpu_s, BURNED_S, 1.0, RUNC_S + steal.seconds()?)
}

pub fn podman_names_its_containers_even_once_they_are_gone() -> Result<()> {
    Node::isolate(|node| {
        let podman = Podman::new(node)?;
        let service = podman.serve("/run/podman.sock")?;
        let run = |args: &str| stdout(&mut podman.run(args)?);
        let older_id = run(&format!("-d --name older {IMAGE} /load spin --sleep-us 50000"))?;
        let agent = Agent::stat(&format!("{FLAGS} --docker-socket unix:///run/podman.sock"))?;
        let steal = Steal::start()?;
        let web_id = run(&format!("-d --name web -l team=shop -l secret=x {IMAGE} /load spin"))?;
        let older = podman.cgroup_of(&older_id);
        let web = podman.cgroup_of(&web_id);
        wait_until("web to work", || Ok(agent.rows()?.of(&web).cpu_s() > 1.0))?;
        node.freeze(&web)?;

        // The runtime answers nothing until this container has come and gone.
        service.freeze()?;
        run(&format!("--rm --name brief -l team=ci --cidfile /run/id {IMAGE} /load burn 200000"))?;
        let brief = podman.cgroup_of(&fs::read_to_string("/run/id")?);
        agent.wait_intervals(10)?;
        ensure!(agent.rows()?.of(&brief).0.is_empty(), "it did not wait for names");
        service.signal(Signal::CONT)?;
        wait_until("the brief one's row", || Ok(!agent.rows()?.of(&brief).0.is_empty()))?;

        let finished = agent.stop()?;
        ensure!(!finished.stdout.contains("secret"), "a label was reported unasked");
        let rows = finished.rows()?;
        check_names(&rows, &older, "older", &IMAGE_ATTRIBUTES)?;
        let web_attributes = [
            ("container.id", &*web_id),
            ("container.name", "web"),
            ("container.runtime.name", "podman"),
            ("container.label.team", "shop"),
        ];
        check_names(&rows, &web, "web", &web_attributes)?;
        let brief_attributes = [IMAGE_ATTRIBUTES[0], ("container.label.team", "ci")];
        check_names(&rows, &brief, "brief", &brief_attributes)?;
        let cpu_s = rows.of(&web).cpu_s();
        close_or_above("web", cpu_s, node.cpu_s(&web)?, TOLERANCE_PERCENT, steal.seconds()?)?;
        check_brief(&rows, &brief, &steal)
    })
}

pub fn containerd_names_pods_sandboxes_and_containers() -> Result<()> {
    const UID: &str = "7c1f0a52-93de-4b6a-8f10-2d4e6a8c0b13";
    Node::isolate(|node| {
        let containerd = Containerd::start(node)?;
        let flags = format!("{FLAGS} --cri-socket {}", Containerd::SOCKET);
        let agent = Agent::stat(&flags)?;
        let by_pod = Agent::stat(&format!("{flags} --group-by pod"))?;
        let steal = Steal::start()?;

        let pod = containerd.run_pod(&node.top.path, ["shop", "web-0", UID], ("team", "shop"))?;
        let in_pod = |id: &str| format!("{}/{id}", pod.cgroup);
        let brief = in_pod(&containerd.run(&pod, "migrate", "burn 200000")?);
        wait_until("the brief one to go", || Ok(node.cpu_s(&brief).is_err()))?;
        let app = in_pod(&containerd.run(&pod, "app", "spin")?);
        wait_until("the app to work", || Ok(agent.rows()?.of(&app).cpu_s() > 1.0))?;
        node.freeze(&app)?;

        let rows = agent.stop()?.rows()?;
        let pod_rows = by_pod.stop()?.rows()?;
        let pod_attributes = [
            ("k8s.namespace.name", "shop"),
            ("k8s.pod.name", "web-0"),
            ("k8s.pod.uid", UID),
            ("k8s.pod.label.team", "shop"),
        ];
        let app_attributes =
            [&pod_attributes[..], &IMAGE_ATTRIBUTES, &[("k8s.container.name", "app")]].concat();
        check_names(&rows, &app, "web-0/app", &app_attributes)?;
        check_names(&rows, &brief, "web-0/migrate", &IMAGE_ATTRIBUTES)?;
        check_names(&rows, &in_pod(&pod.sandbox_id), "web-0/sandbox", &pod_attributes)?;
        check_names(&pod_rows, &pod.cgroup, "web-0", &pod_attributes)?;
        check_brief(&rows, &brief, &steal)?;
        for (rows, path) in [(&rows, &app), (&pod_rows, &pod.cgroup)] {
            let cpu_s = rows.of(path).cpu_s();
            close_or_above("cpu_s", cpu_s, node.cpu_s(path)?, TOLERANCE_PERCENT, steal.seconds()?)?;
        }
        Ok(())
    })
}

pub fn a_renamed_container_starts_new_series() -> Result<()> {
    Node::isolate(|node| {
        let podman = Podman::new(node)?;
        let _service = podman.serve("/run/podman.sock")?;
        let (receiver, agent) = export("--name-wait 1m --docker-socket /run/podman.sock")?;
        let steal = Steal::start()?;
        let id = stdout(&mut podman.run(&format!("-d --name green {IMAGE} /load spin"))?)?;
        receiver.wait_until("the first name", |store| named(store, "green").is_some())?;
        podman.output("rename green live")?;
        receiver.wait_until("the second name", |store| {
            named(store, "live").is_some_and(|live| live.total(CPU_TIME) > 0.5)
        })?;
        node.freeze(&podman.cgroup_of(&id))?;
        agent.stop()?;

        let store = &receiver.state().store;
        let old = named(store, "green").context("the old name is gone")?;
        let new = named(store, "live").context("the new name is gone")?;
        ensure!(old.has_ended() && !new.has_ended(), "only the old series should have ended");
        let exported_s = old.total(CPU_TIME) + new.total(CPU_TIME);
        let cpu_s = node.cpu_s(&podman.cgroup_of(&id))?;
        close_or_above("both names", exported_s, cpu_s, TOLERANCE_PERCENT, steal.seconds()?)?;
        store.check()
    })
}

/// The resource of the container with this name.
fn named<'a>(store: &'a Store, name: &str) -> Option<&'a Resource> {
    store.resources.values().find(|resource| resource.get("container.name") == name)
}
