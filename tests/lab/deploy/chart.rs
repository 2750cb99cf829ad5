//! The Helm chart, installed in a real API server. Podman runs its pod from what the server has
//! stored, which is quicker than [a kubelet](super::kubelet).

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use cgmeter_tests::agent::{Agent, PublicCopy, output};
use cgmeter_tests::close_or_above;
use cgmeter_tests::host::Steal;
use cgmeter_tests::receiver::{Protocol, Receiver};
use cgmeter_tests::scenarios::containers::log_for;
use rustix::thread::CapabilitySet;
use serde_json::Value;

use super::cluster::{api, build_image, helm, import_roots, start_api_server};
use super::{get, source, wait_for_series};
use crate::host::node::{Node, stdout};
use crate::host::readers::{check_answer, check_only_the_token_shows_it, plant};
use crate::lab;
use crate::lab::runtimes::{Containerd, Podman, TOLERANCE_PERCENT};

const UID: &str = "3b9d6f10-52aa-4e07-b1c4-8d2f0e6a7c35";

/// The offset of `e_machine` in an ELF header, and two of its values.
const ELF_MACHINE_OFFSET: usize = 18;
const EM_X86_64: u8 = 62;
const EM_AARCH64: u8 = 183;

pub fn the_chart_installs_and_its_pod_measures_the_host() -> Result<()> {
    Node::isolate(|node| {
        let (_etcd, _server) = start_api_server(node)?;
        let containerd = Containerd::start(node)?;
        let receiver = Receiver::start(Protocol::Http)?;
        let podman = Podman::new(node)?;
        build_image(&podman)?;
        let common = "--set image.repository=localhost/cgmeter,config.interval=200ms \
                      --set config.event={cpu-clock},config.name-wait=1m,config.max-workloads=1000";
        let port = receiver.address.port();
        let socket_and_otlp = format!(
            "--set criSocket={},otlp.endpoint=http://$(NODE_IP):{port}",
            Containerd::SOCKET
        );

        let names = ["shop", "web-0", UID];
        let pod = containerd.run_pod(&node.top.path, names, ("team", "shop"))?;
        let id = containerd.run(&pod, "app", "spin --sleep-us 10000")?;
        log_for("/var/log".as_ref(), names, ("app", &id))?;
        let app = ["cgmeter_workload_name=\"web-0/app\"", "k8s_node_name=\"n1\""];

        // With the defaults the agent has no runtime's socket, and names come from the logs.
        let secretive = node.top.child("secretive")?;
        let planted = plant(&secretive)?;
        let agent = Agent::start(&mut podman.run(&install("plain", common)?)?)?;
        let counted = ["cgmeter_perf_events_total", "cpu-clock"];
        ensure!(wait_for_series(&[&app[..], &counted].concat())? > 0.0, "nothing was counted");
        ensure!(get("http://127.0.0.1:9464/healthz")? == "ok\n");
        let pid = podman.output("inspect --latest --format {{.State.Pid}}")?;
        let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
        ensure!(status.contains("CapEff:\t000000c000000000"), "not just BPF and PERFMON: {status}");

        // Only the pod's own cgmeter finds the token, which an upgrade keeps.
        let token = token_in("plain-cgmeter")?;
        check_only_the_token_shows_it("127.0.0.1:9464", &token)?;
        let why = format!("why {} --from :9464 --format json", secretive.path);
        check_answer(&podman.output(&format!("exec --latest cgmeter {why}"))?, Some(&planted))?;
        check_answer(
            &stdout(&mut PublicCopy::new()?.as_nobody(&why, CapabilitySet::empty()))?,
            None,
        )?;
        stdout(&mut helm(&format!("upgrade plain CHART {common} --set podLabels.a=b"))?)?;
        ensure!(token_in("plain-cgmeter")? == token, "an upgrade changed the token");
        let finished = agent.stop()?;
        ensure!(!finished.stderr.contains("cgmeter: warning"), "{}", finished.stderr);

        let run_args = install(
            "full",
            &format!("{common} {socket_and_otlp} --set tokenSecret=plain-cgmeter"),
        )?;
        ensure!(token_in("full-cgmeter").is_err(), "the chart made a token beside the user's");
        let agent = Agent::start(&mut podman.run(&run_args)?)?;
        let steal = Steal::start()?;
        let late = format!("{}/{}", pod.cgroup, containerd.run(&pod, "late", "spin")?);
        receiver.wait_until("work", |store| store.total(&late, "cgmeter.cpu.time") > 1.0)?;
        node.freeze(&late)?;
        agent.stop()?;
        let store = &receiver.state().store;
        let resource = store.find(&late).context("not exported")?;
        ensure!(resource.get("container.image.name") == "registry.test:5000/load");
        for key in collector_associations()? {
            ensure!(!resource.get(&key).is_empty(), "the Collector looks for {key} in vain");
        }
        let cpu_s = resource.total("cgmeter.cpu.time");
        close_or_above("cpu_s", cpu_s, node.cpu_s(&late)?, TOLERANCE_PERCENT, steal.seconds()?)?;

        // The server must refuse an invalid release, or its accepting the others proves nothing.
        let invalid = format!("install invalid CHART {common} --set resources.limits.memory=1Ki");
        let refusal = output(&mut helm(&invalid)?)?;
        ensure!(refusal.stderr.contains("less than or equal to memory limit"));
        Ok(())
    })
}

pub fn the_chart_passes_helm_and_refuses_mistakes() -> Result<()> {
    let all = "--set image.repository=r,podMonitor.enabled=true,podMonitor.labels.release=p \
               --set otlp.headersSecret=s,criSocket=/run/crio/crio.sock,podLabels.a=b \
               --set seLinuxType=spc_t,serviceAccount.create=true,podLogsDir=/data/pods \
               --set extraEnv[0].name=A,extraVolumes[0].name=v,extraVolumeMounts[0].name=v";
    stdout(&mut helm(&format!("lint --strict CHART {all}"))?)?;
    let chart = stdout(&mut helm("show chart CHART")?)?;
    ensure!(chart.contains(concat!("appVersion: ", env!("CARGO_PKG_VERSION"), "\n")), "{chart}");
    let rendered = stdout(&mut helm(&format!("template CHART {all}"))?)?;
    for line in ["{type: \"spc_t\"}", "kind: ServiceAccount", "{path: \"/data/pods\","] {
        ensure!(rendered.contains(line), "{rendered}");
    }
    for (values, cause) in [("port=9464", "image.repository"), ("otlp.endpont=x", "endpont")] {
        let refusal = output(&mut helm(&format!("template CHART --set {values}"))?)?;
        ensure!(!refusal.status.success() && refusal.stderr.contains(cause), "{}", refusal.stderr);
    }
    Ok(())
}

pub fn one_manifest_has_an_image_for_amd64_and_for_arm64() -> Result<()> {
    let tarballs = [lab::part("tarball/amd64")?, lab::part("tarball/arm64")?];
    Node::isolate(|node| {
        let podman = Podman::new(node)?;
        import_roots(&podman)?;
        let mut script = node.command(source("deploy/build-image.sh"))?;
        script.env("PODMAN", Podman::invocation()?).env("CERTIFICATES", "localhost/roots");
        stdout(script.arg("both").args(tarballs))?;

        // A folder stands for the registry.
        podman.output("manifest push -q --all both oci:/run/pushed")?;
        let blob = |descriptor: &Value| {
            let digest = descriptor["digest"].as_str().unwrap_or_default().replace(':', "/");
            format!("/run/pushed/blobs/{digest}")
        };
        let read = |path: String| anyhow::Ok(serde_json::from_slice::<Value>(&fs::read(path)?)?);
        let index = read("/run/pushed/index.json".into())?;
        let list = read(blob(&index["manifests"][0]))?;
        let images = list["manifests"].as_array().context("no images")?;
        ensure!(images.len() == 2, "{list}");
        let platforms = [("amd64", EM_X86_64), ("arm64", EM_AARCH64)];
        for (image, (architecture, machine)) in images.iter().zip(platforms) {
            ensure!(image["platform"]["architecture"] == architecture, "{list}");
            let image = read(blob(image))?;
            ensure!(read(blob(&image["config"]))?["architecture"] == architecture, "{image}");
            let mut tar = Command::new("tar");
            let binary =
                tar.args(["-xOf", &blob(&image["layers"][1]), "usr/bin/cgmeter"]).output()?;
            ensure!(
                binary.stdout.get(ELF_MACHINE_OFFSET) == Some(&machine),
                "{architecture} has another binary"
            );
        }
        Ok(())
    })
}

/// Installs a release, and returns the arguments with which `podman run` does what a
/// kubelet on the node `n1` would.
fn install(release: &str, values: &str) -> Result<String> {
    stdout(&mut helm(&format!("install {release} CHART {values}"))?)?;
    let daemon_set =
        api(&format!("/apis/apps/v1/namespaces/default/daemonsets/{release}-cgmeter"))?;
    let pod = &daemon_set["spec"]["template"]["spec"];
    let container = &pod["containers"][0];

    let mut args = confinement_args(pod, container);
    for variable in list(&container["env"]) {
        args.push(env_arg(variable));
    }
    for mount in list(&container["volumeMounts"]) {
        args.push(prepare_volume(pod, mount)?);
    }
    args.push(format!("--pull never {}", text(&container["image"])));
    args.extend(list(&container["args"]).iter().map(text));
    println!("podman run {}", args.join(" "));
    Ok(args.join(" "))
}

/// The arguments for a container's user, namespaces, privileges and memory limit.
fn confinement_args(pod: &Value, container: &Value) -> Vec<String> {
    let security = &container["securityContext"];
    let mut args = vec![format!("--rm --cgroupns private --user {}", security["runAsUser"])];
    if pod["hostPID"] == true {
        args.push("--pid host".to_owned());
    }
    if security["readOnlyRootFilesystem"] == true {
        args.push("--read-only --read-only-tmpfs=false".to_owned());
    }
    if security["allowPrivilegeEscalation"] == false {
        args.push("--security-opt no-new-privileges".to_owned());
    }
    if security["seccompProfile"]["type"] == "Unconfined" {
        args.push("--security-opt seccomp=unconfined".to_owned());
    }
    let memory_limit = text(&container["resources"]["limits"]["memory"]).replace("Mi", "m");
    args.push(format!("--memory {memory_limit}"));
    for change in ["drop", "add"] {
        for capability in list(&security["capabilities"][change]) {
            args.push(format!("--cap-{change} {}", text(capability)));
        }
    }
    args
}

fn env_arg(variable: &Value) -> String {
    let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
        Some("spec.nodeName") => "n1".to_owned(),
        Some("status.hostIP") => "127.0.0.1".to_owned(),
        _ => text(&variable["value"]).replace("$(NODE_IP)", "127.0.0.1"),
    };
    format!("--env {}={value}", text(&variable["name"]))
}

/// Makes the folder behind a mount if a kubelet would, and returns the argument that mounts it.
fn prepare_volume(pod: &Value, mount: &Value) -> Result<String> {
    let volume = list(&pod["volumes"]).iter().find(|volume| volume["name"] == mount["name"]);
    let volume = volume.context("a mount has no volume")?;
    let dir = match volume["projected"]["sources"].as_array() {
        Some(sources) => write_projection(sources)?,
        None => text(&volume["hostPath"]["path"]),
    };
    let belongs_to_agent = volume["hostPath"]["type"] == "DirectoryOrCreate";
    ensure!(belongs_to_agent || mount["readOnly"] == true, "{mount} is writable");
    if belongs_to_agent {
        fs::create_dir_all(&dir)?;
    }
    let access = if belongs_to_agent { "rw" } else { "ro" };
    Ok(format!("--volume {dir}:{}:{access}", text(&mount["mountPath"])))
}

/// Writes the files of a ConfigMap and of a Secret to a new folder, and returns its path.
fn write_projection(sources: &[Value]) -> Result<String> {
    let [config_map, secret] = sources else { bail!("unexpected sources: {sources:?}") };
    let name = text(&config_map["configMap"]["name"]);
    let dir = format!("/run/{name}");
    fs::create_dir(&dir)?;
    let config_map = api(&format!("/api/v1/namespaces/default/configmaps/{name}"))?;
    for (file, content) in config_map["data"].as_object().context("no data")? {
        fs::write(Path::new(&dir).join(file), text(content))?;
    }
    let item = &secret["secret"]["items"][0];
    ensure!(item["key"] == "token" && item["mode"] == 0o400, "{secret}");
    let file = Path::new(&dir).join(text(&item["path"]));
    fs::write(&file, token_in(&text(&secret["secret"]["name"]))?)?;
    fs::set_permissions(file, fs::Permissions::from_mode(0o400))?;
    Ok(dir)
}

fn token_in(secret: &str) -> Result<String> {
    let secret = api(&format!("/api/v1/namespaces/default/secrets/{secret}"))?;
    Ok(String::from_utf8(BASE64_STANDARD.decode(text(&secret["data"]["token"]))?)?)
}

/// The elements of an array, or none if the value is anything else.
fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A string without its quotes, or any other value as JSON.
fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// The attributes by which `deploy/collector.yaml` finds a pod. The lab's Collector lacks that
/// processor, so Helm's YAML parser reads the file.
fn collector_associations() -> Result<Vec<String>> {
    fs::create_dir_all("/run/echo/templates")?;
    fs::write("/run/echo/Chart.yaml", "{apiVersion: v2, name: echo, version: 1.0.0}")?;
    fs::write("/run/echo/templates/values.yaml", "values: {{ toJson .Values }}")?;
    let echoed = stdout(helm("template /run/echo -f")?.arg(source("deploy/collector.yaml")))?;
    let config: Value = serde_json::from_str(echoed.split_once("values: ").context("no echo")?.1)?;

    let pipeline = config["service"]["pipelines"]["metrics"].as_object().context("no pipeline")?;
    for (section, names) in pipeline {
        for name in list(names).iter().filter_map(Value::as_str) {
            ensure!(config[section][name].is_object(), "{section} lacks {name}");
        }
    }
    let rules = config["processors"]["k8s_attributes"]["pod_association"].as_array();
    let mut keys = Vec::new();
    for rule in rules.context("no association")? {
        for source in list(&rule["sources"]) {
            ensure!(source["from"] == "resource_attribute", "{source} would find the agent's pod");
            keys.push(source["name"].as_str().unwrap_or_default().to_owned());
        }
    }
    ensure!(!keys.is_empty(), "the Collector would find no pod");
    Ok(keys)
}
