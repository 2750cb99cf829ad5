//! Names from the Container Runtime Interface, version 1, as containerd and CRI-O serve
//! it. The messages have only the fields that we read; protobuf skips the rest.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, anyhow};
use http::uri::PathAndQuery;
use prost::Message;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Status};
use tonic_prost::ProstCodec;

use super::{MAX_RESPONSE_BYTES, Naming};
use crate::workload::identity::{Identity, Kind};
use crate::workload::pending::{Names, Reply};

#[derive(Message)]
struct ListPodSandboxResponse {
    #[prost(message, repeated, tag = 1)]
    items: Vec<PodSandbox>,
}

#[derive(Message)]
struct PodSandbox {
    #[prost(string, tag = 1)]
    id: String,
    #[prost(message, required, tag = 2)]
    metadata: PodSandboxMetadata,
    #[prost(map = "string, string", tag = 5)]
    labels: HashMap<String, String>,
}

#[derive(Message)]
struct PodSandboxMetadata {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(string, tag = 2)]
    uid: String,
    #[prost(string, tag = 3)]
    namespace: String,
}

#[derive(Message)]
struct ContainerStatusRequest {
    #[prost(string, tag = 1)]
    container_id: String,
}

#[derive(Message)]
struct ContainerStatusResponse {
    #[prost(message, required, tag = 1)]
    status: ContainerStatus,
}

#[derive(Message)]
struct ContainerStatus {
    #[prost(message, required, tag = 2)]
    metadata: Named,
    #[prost(message, required, tag = 8)]
    image: Named,
    #[prost(map = "string, string", tag = 12)]
    labels: HashMap<String, String>,
}

/// Both `ContainerMetadata` and `ImageSpec` begin with a name.
#[derive(Message)]
struct Named {
    #[prost(string, tag = 1)]
    name: String,
}

pub async fn look_up(socket: &Path, wanted: &[&Identity], naming: &Naming) -> Result<Vec<Reply>> {
    let channel = Endpoint::from_shared(format!("unix://{}", socket.display()))?.connect().await?;
    let mut client = Grpc::new(channel).max_decoding_message_size(MAX_RESPONSE_BYTES);
    let sandboxes: ListPodSandboxResponse =
        call(&mut client, "/runtime.v1.RuntimeService/ListPodSandbox", ())
            .await
            .map_err(explain)?;
    let by_id: HashMap<_, _> =
        sandboxes.items.iter().map(|sandbox| (&sandbox.id, sandbox)).collect();
    let by_uid: HashMap<_, _> =
        sandboxes.items.iter().map(|sandbox| (&sandbox.metadata.uid, sandbox)).collect();
    let of_pod = |sandbox: &&PodSandbox| Names {
        pod: Some((sandbox.metadata.namespace.clone(), sandbox.metadata.name.clone())),
        labels: naming.chosen("k8s.pod.label", &sandbox.labels),
        ..Names::default()
    };

    let mut replies = Vec::new();
    for Identity { kind, container_id, pod, .. } in wanted {
        let in_pod = pod.as_ref().and_then(|pod| by_uid.get(&pod.uid)).map(of_pod);
        replies.push(match container_id {
            None => in_pod.map_or(Reply::SoFar(Names::default()), Reply::Whole),
            Some(id) if let Some(sandbox) = by_id.get(id) => {
                Reply::Whole(Names { is_sandbox: true, ..of_pod(sandbox) })
            }
            Some(id) => match status(&mut client, id).await? {
                Some(ContainerStatus { metadata, image, labels }) => {
                    let labelled = || by_uid.get(labels.get("io.kubernetes.pod.uid")?).map(of_pod);
                    let mut names = in_pod.or_else(labelled).unwrap_or_default();
                    names.pod_container = (!metadata.name.is_empty()).then_some(metadata.name);
                    names.image = Some(image.name);
                    names.labels.extend(naming.chosen("container.label", &labels));
                    Reply::Whole(names)
                }
                // A sandbox is listed only once it has started.
                None if pod.is_some() || *kind == Kind::Sandbox => {
                    Reply::SoFar(in_pod.unwrap_or_default())
                }
                None => Reply::Final(Names::default()),
            },
        });
    }
    Ok(replies)
}

async fn status(client: &mut Grpc<Channel>, id: &str) -> Result<Option<ContainerStatus>> {
    let request = ContainerStatusRequest { container_id: id.to_owned() };
    match call(client, "/runtime.v1.RuntimeService/ContainerStatus", request).await {
        Ok(ContainerStatusResponse { status }) => Ok(Some(status)),
        // cri-dockerd has no code for a container that it does not know.
        Err(status) if matches!(status.code(), Code::NotFound | Code::Unknown) => Ok(None),
        Err(status) => Err(explain(status)),
    }
}

async fn call<Response: Message + Default + 'static>(
    client: &mut Grpc<Channel>,
    method: &'static str,
    request: impl Message + 'static,
) -> Result<Response, Status> {
    client.ready().await.map_err(|err| Status::from_error(err.into()))?;
    let method = PathAndQuery::from_static(method);
    Ok(client.unary(Request::new(request), method, ProstCodec::default()).await?.into_inner())
}

fn explain(status: Status) -> anyhow::Error {
    match status.code() {
        Code::Unimplemented => anyhow!("it does not serve CRI v1; is its CRI plugin disabled?"),
        code => anyhow!("gRPC {code:?}: {}", status.message()),
    }
}
