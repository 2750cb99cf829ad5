//! Names from Docker's API, which Podman serves too. It lists containers and never
//! inspects one, as that would hand us its environment.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use http::HeaderMap;
use reqwest::{Client, Url, redirect};
use serde::Deserialize;
use serde_json::json;

use super::{MAX_RESPONSE_BYTES, Naming};
use crate::workload::identity::Identity;
use crate::workload::pending::{Names, Reply};

/// Keeps a URL under 8 KiB.
const IDS_PER_REQUEST: usize = 64;

/// How much longer than `--name-wait` ago to look for a container that is gone.
const EVENTS_MARGIN: Duration = Duration::from_secs(10);

type Labels = HashMap<String, String>;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListedContainer {
    id: String,
    names: Option<Vec<String>>,
    image: Option<String>,
    labels: Option<Labels>,
}

#[derive(Deserialize)]
struct DockerEvent {
    #[serde(rename = "Actor")]
    actor: Actor,
}

#[derive(Deserialize)]
struct Actor {
    #[serde(rename = "ID")]
    id: String,
    /// The container's labels, with its `name` and `image` among them.
    #[serde(rename = "Attributes")]
    attributes: Option<Labels>,
}

pub async fn look_up(socket: &Path, wanted: &[&Identity], naming: &Naming) -> Result<Vec<Reply>> {
    // reqwest insists on a rustls provider even for plain HTTP, and relies on `main` to install it.
    let client = Client::builder().unix_socket(socket).redirect(redirect::Policy::none());
    let client = client.tls_certs_only([]).build()?;
    let mut ids: Vec<_> =
        wanted.iter().filter_map(|identity| identity.container_id.as_deref()).collect();
    let mut found = HashMap::new();
    let mut is_podman = false;

    for ids in ids.chunks(IDS_PER_REQUEST) {
        let query = [("all", "1".to_owned()), ("filters", json!({ "id": ids }).to_string())];
        let (headers, body) = get(&client, "containers/json", &query).await?;
        is_podman = headers.contains_key("libpod-api-version");
        let containers: Vec<ListedContainer> = serde_json::from_slice(&body)?;
        for ListedContainer { id, names, image, labels } in containers {
            // Its other names, like `/web/db`, are links from other containers.
            let mut names = names.iter().flatten().map(|name| name.trim_start_matches('/'));
            let name = names.find(|name| !name.contains('/'));
            found.insert(id, describe(name, image, &labels.unwrap_or_default(), naming));
        }
    }

    // A container that was run with `--rm` may be gone, but its events are not.
    ids.retain(|id| !found.contains_key(*id));
    let now = SystemTime::now().duration_since(UNIX_EPOCH)?;
    for ids in ids.chunks(IDS_PER_REQUEST) {
        // Podman says nothing at all if `until` has passed.
        let end = if is_podman {
            ("stream", "false".to_owned())
        } else {
            ("until", format!("{}.{:09}", now.as_secs(), now.subsec_nanos()))
        };
        let query = [
            ("since", now.saturating_sub(naming.wait + EVENTS_MARGIN).as_secs().to_string()),
            end,
            ("filters", json!({ "type": ["container"], "container": ids }).to_string()),
        ];
        // A proxy in front of the socket may well allow the list and not the events.
        let (_, body) = get(&client, "events", &query).await.unwrap_or_default();
        let events = serde_json::Deserializer::from_slice(&body).into_iter().flatten();
        for DockerEvent { actor } in events {
            let mut labels = actor.attributes.unwrap_or_default();
            let name = labels.remove("name");
            let image = labels.remove("image");
            found.entry(actor.id).or_insert(describe(name.as_deref(), image, &labels, naming));
        }
    }

    // Docker records a container before it makes its cgroup, so one that it does not know by now
    // belongs to another runtime.
    let reply = |identity: &&Identity| {
        let names = identity.container_id.as_ref().and_then(|id| found.get(id));
        names.cloned().map_or(Reply::Final(Names::default()), Reply::Whole)
    };
    Ok(wanted.iter().map(reply).collect())
}

fn describe(name: Option<&str>, image: Option<String>, labels: &Labels, naming: &Naming) -> Names {
    // Kubernetes on Docker says in labels what CRI would.
    let kubernetes = |key| labels.get(&format!("io.kubernetes.{key}")).cloned();
    let is_sandbox = kubernetes("docker.type").is_some_and(|kind| kind == "podsandbox");
    Names {
        pod: kubernetes("pod.namespace").zip(kubernetes("pod.name")),
        pod_container: if is_sandbox { None } else { kubernetes("container.name") },
        container: name.filter(|name| !name.is_empty()).map(str::to_owned),
        image,
        is_sandbox,
        labels: naming.chosen("container.label", labels),
    }
}

async fn get(
    client: &Client,
    path: &str,
    query: &[(&str, String)],
) -> Result<(HeaderMap, Vec<u8>)> {
    let url = Url::parse_with_params(&format!("http://localhost/{path}"), query)?;
    let mut response = client.get(url).send().await?;
    ensure!(response.status().is_success(), "GET /{path} gave HTTP {}", response.status());
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend_from_slice(&chunk);
        ensure!(body.len() <= MAX_RESPONSE_BYTES, "the answer to GET /{path} is over 16 MiB");
    }
    Ok((response.headers().clone(), body))
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::os::unix::net::UnixListener;

    use cgmeter_model::AttributeValue;

    use super::*;

    /// The reply about a container, from a server that answers with each of `bodies` in turn.
    async fn ask(bodies: &[&str]) -> Result<Reply> {
        // In the binary, `main` does this. Another test may have done it already.
        #[expect(deprecated, reason = "no cipher is ever used here")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let dir = tempfile::tempdir()?;
        let identity = Identity::of("/docker/ID");
        let id = identity.container_id.as_deref().unwrap();
        let bodies: Vec<_> = bodies.iter().map(|body| body.replace("$ID", id)).collect();
        let socket = dir.path().join("socket");
        let listener = UnixListener::bind(&socket)?;
        std::thread::spawn(move || {
            for (body, mut stream) in bodies.into_iter().zip(listener.incoming().flatten()) {
                // The request ends with an empty line.
                BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
                let _ = write!(stream, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{body}");
            }
        });
        let naming = Naming { labels: vec!["team".into(), "name".into()], ..Naming::default() };
        Ok(look_up(&socket, &[&identity], &naming).await?.remove(0))
    }

    #[tokio::test]
    async fn a_container_is_the_same_in_the_list_and_in_past_events() {
        let expected = Reply::Whole(Names {
            container: Some("db".into()),
            image: Some("redis:8".into()),
            labels: vec![("container.label.team".into(), AttributeValue::Text("a".into()))],
            ..Names::default()
        });
        let listed = r#"[{"Id":"$ID","Names":["/web/alias","/db"],"Image":"redis:8",
            "Labels":{"team":"a","other":"b"}}]"#;
        assert_eq!(ask(&[listed]).await.unwrap(), expected);
        let event =
            r#"{"Actor":{"ID":"$ID","Attributes":{"name":"db","image":"redis:8","team":"a"}}}"#;
        assert_eq!(ask(&["[]", event]).await.unwrap(), expected);
        assert_eq!(ask(&["[]", ""]).await.unwrap(), Reply::Final(Names::default()));
    }

    #[tokio::test]
    async fn kubernetes_on_docker_is_read_from_its_labels() {
        let listed = r#"[{"Id":"$ID","Names":null,"Labels":{"io.kubernetes.pod.name":"web-0",
            "io.kubernetes.pod.namespace":"shop","io.kubernetes.container.name":"POD",
            "io.kubernetes.docker.type":"podsandbox"}}]"#;
        let pod = Some(("shop".into(), "web-0".into()));
        let expected = Names { pod, is_sandbox: true, ..Names::default() };
        assert_eq!(ask(&[listed]).await.unwrap(), Reply::Whole(expected));
    }

    #[tokio::test]
    async fn nonsense_and_floods_are_errors() {
        assert!(ask(&["<html>"]).await.is_err());
        let flood = ask(&[&" ".repeat(MAX_RESPONSE_BYTES + 1)]).await;
        assert!(flood.unwrap_err().to_string().contains("16 MiB"));
    }
}
