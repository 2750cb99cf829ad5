//! containerd, driven through CRI as a kubelet would.

use std::collections::HashMap;
use std::fs::{self, File};

use anyhow::Result;
use cgmeter_tests::load::Process;
use cgmeter_tests::wait_until;
use prost::Message;
use tonic::client::Grpc;
use tonic::transport::Endpoint;
use tonic_prost::ProstCodec;

use super::{IMAGE, Podman};
use crate::host::node::{Node, stdout};
use crate::lab;

/// CRI's `NamespaceMode` for sharing the node's namespace.
const NAMESPACE_MODE_NODE: i32 = 2;

pub struct Containerd {
    _daemon: Process,
}

pub struct Pod {
    pub sandbox_id: String,
    pub cgroup: String,
    config: PodConfig,
}

impl Containerd {
    pub const SOCKET: &str = "/run/containerd/containerd.sock";

    pub fn start(node: &Node) -> Result<Self> {
        let config = format!(
            r#"
            version = 2
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{IMAGE}"
            restrict_oom_score_adj = true
            disable_apparmor = true
            containerd.snapshotter = "native"
            cni.conf_dir = "/run/cni"
            "#
        );
        fs::write("/run/containerd.toml", config)?;
        let bin = lab::part("containerd")?;
        let mut command = node.command(bin.join("containerd"))?;
        command.args(["--config", "/run/containerd.toml"]);
        command.env("PATH", format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", bin.display()));
        let daemon = Process::spawn(command.stderr(File::create("/var/log/containerd")?))?;
        wait_until("containerd", || Ok(call::<()>("RuntimeService/ListPodSandbox", ()).is_ok()))?;

        let containerd = Self { _daemon: daemon };
        containerd.import(node, &Podman::new(node)?, IMAGE)?;
        Ok(containerd)
    }

    /// Copies an image from Podman.
    pub fn import(&self, node: &Node, podman: &Podman<'_>, image: &str) -> Result<()> {
        podman.output(&format!("save -q -o /run/image.tar {image}"))?;
        let import = "-n k8s.io images import --snapshotter native /run/image.tar";
        stdout(node.command(lab::part("containerd")?.join("ctr"))?.args(import.split(' ')))?;
        fs::remove_file("/run/image.tar")?;
        wait_until("CRI to learn of the image", || {
            let spec = Metadata { name: image.to_owned(), ..Metadata::default() };
            Ok(!call::<Vec<u8>>("ImageService/ImageStatus", spec.encode_to_vec())?.is_empty())
        })
    }

    /// Starts a burstable pod with one label below `top`. `pod` is its namespace, name and UID.
    pub fn run_pod(&self, top: &str, pod: [&str; 3], label: (&str, &str)) -> Result<Pod> {
        let [namespace, name, uid] = pod.map(str::to_owned);
        let cgroup = format!("{top}/kubepods/burstable/pod{uid}");
        // The pod is in the node's network, which needs no CNI.
        let security = Security { namespaces: Namespaces { network: NAMESPACE_MODE_NODE } };
        let config = PodConfig {
            metadata: Metadata { name, uid, namespace },
            labels: [(label.0.to_owned(), label.1.to_owned())].into(),
            linux: Linux { cgroup_parent: cgroup.clone(), security },
        };
        // prost encodes a `Vec<u8>` or a `String` as a message with that value alone, as field 1.
        let sandbox_id = call("RuntimeService/RunPodSandbox", config.encode_to_vec())?;
        Ok(Pod { sandbox_id, cgroup, config })
    }

    /// Starts `load ARGS` in a container, and returns its id.
    pub fn run(&self, pod: &Pod, name: &str, args: &str) -> Result<String> {
        let config = ContainerConfig {
            metadata: Metadata { name: name.to_owned(), ..Metadata::default() },
            image: Metadata { name: IMAGE.to_owned(), ..Metadata::default() },
            command: ["/load"].into_iter().chain(args.split(' ')).map(str::to_owned).collect(),
        };
        let request = CreateContainerRequest {
            sandbox_id: pod.sandbox_id.clone(),
            config,
            pod: pod.config.clone(),
        };
        let id: String = call("RuntimeService/CreateContainer", request)?;
        call::<()>("RuntimeService/StartContainer", id.clone())?;
        Ok(id)
    }
}

/// Calls a method of CRI. The messages below have only the fields that these tests set.
fn call<R: Message + Default + 'static>(
    method: &str,
    request: impl Message + 'static,
) -> Result<R> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let endpoint = Endpoint::from_shared(format!("unix://{}", Containerd::SOCKET))?;
        let mut client = Grpc::new(endpoint.connect().await?);
        client.ready().await?;
        let request = tonic::Request::new(request);
        let method = format!("/runtime.v1.{method}");
        Ok(client.unary(request, method.parse()?, ProstCodec::default()).await?.into_inner())
    })
}

#[derive(Clone, Message)]
struct PodConfig {
    #[prost(message, required, tag = 1)]
    metadata: Metadata,
    #[prost(map = "string, string", tag = 6)]
    labels: HashMap<String, String>,
    #[prost(message, required, tag = 8)]
    linux: Linux,
}

/// A pod's metadata. With only a name, it also encodes as a container's metadata or an image spec.
#[derive(Clone, Message)]
struct Metadata {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(string, tag = 2)]
    uid: String,
    #[prost(string, tag = 3)]
    namespace: String,
}

#[derive(Clone, Message)]
struct Linux {
    #[prost(string, tag = 1)]
    cgroup_parent: String,
    #[prost(message, required, tag = 2)]
    security: Security,
}

#[derive(Clone, Message)]
struct Security {
    #[prost(message, required, tag = 1)]
    namespaces: Namespaces,
}

#[derive(Clone, Message)]
struct Namespaces {
    #[prost(int32, tag = 1)]
    network: i32,
}

#[derive(Message)]
struct CreateContainerRequest {
    #[prost(string, tag = 1)]
    sandbox_id: String,
    #[prost(message, required, tag = 2)]
    config: ContainerConfig,
    #[prost(message, required, tag = 3)]
    pod: PodConfig,
}

#[derive(Message)]
struct ContainerConfig {
    #[prost(message, required, tag = 1)]
    metadata: Metadata,
    #[prost(message, required, tag = 2)]
    image: Metadata,
    #[prost(string, repeated, tag = 3)]
    command: Vec<String>,
}
