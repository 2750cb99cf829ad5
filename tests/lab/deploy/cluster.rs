//! What a chart needs: Helm, a real API server, and the agent's image.

use std::fs::{self, File};
use std::process::Command;

use anyhow::{Context, Result};
use cgmeter_tests::load::Process;
use cgmeter_tests::wait_until;
use serde_json::Value;

use super::{source, tool, unpack};
use crate::host::node::{Node, shell};
use crate::lab::runtimes::Podman;

pub const AGENT_IMAGE: &str = concat!("localhost/cgmeter:", env!("CARGO_PKG_VERSION"));
pub const SERVER: &str = "https://127.0.0.1:6443";
pub const CERTIFICATE: &str = "/run/certificates/apiserver.crt";

const CURL: &str = "curl -sS --fail-with-body --noproxy '*' --oauth2-bearer test \
                    --cacert /run/certificates/apiserver.crt";

/// `helm ARGS`, in which `CHART` stands for the chart's folder.
pub fn helm(args: &str) -> Result<Command> {
    let mut command = tool("helm", "")?;
    for arg in args.split_whitespace() {
        command.arg(if arg == "CHART" { source("deploy/helm/cgmeter") } else { arg.into() });
    }
    // Helm must never reach the user's own cluster.
    command.env_clear().env("HOME", "/run/helm").env("KUBECONFIG", "/dev/null");
    command.env("HELM_KUBEAPISERVER", SERVER).env("HELM_KUBETOKEN", "test");
    command.env("HELM_KUBECAFILE", CERTIFICATE);
    Ok(command)
}

/// Returns etcd and the API server, once the server answers.
pub fn start_api_server(node: &Node) -> Result<(Process, Process)> {
    crate::lab::part("curl")?;
    fs::write("/run/tokens", "test,test,test,system:masters\n")?;
    let key = rcgen::KeyPair::generate()?;
    fs::write("/run/accounts.pem", key.serialize_pem() + &key.public_key_pem())?;
    let start = |name: &str, args: &str| {
        let mut command = node.command(tool(name, "")?.get_program())?;
        command.args(args.split_whitespace());
        Process::spawn(command.stderr(File::create(format!("/var/log/{name}"))?))
    };
    let etcd = start("etcd", "--data-dir /run/etcd")?;
    let server = start(
        "kube-apiserver",
        "--etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 \
         --advertise-address 127.0.0.1 --endpoint-reconciler-type none \
         --cert-dir /run/certificates --token-auth-file /run/tokens \
         --service-account-issuer test --service-account-key-file /run/accounts.pem \
         --service-account-signing-key-file /run/accounts.pem",
    )?;
    let ready = wait_until("the API server", || Ok(api("/api/v1/namespaces/default").is_ok()));
    ready.with_context(|| fs::read_to_string("/var/log/kube-apiserver").unwrap_or_default())?;
    Ok((etcd, server))
}

pub fn api(path: &str) -> Result<Value> {
    Ok(serde_json::from_str(&shell(&format!("{CURL} {SERVER}{path}"))?)?)
}

pub fn create(path: &str, object: &Value) -> Result<()> {
    fs::write("/run/object.json", object.to_string())?;
    shell(&format!("{CURL} --json @/run/object.json {SERVER}{path}"))?;
    Ok(())
}

/// Imports the host's root certificates as `localhost/roots`, in place of an image from a registry.
pub fn import_roots(podman: &Podman<'_>) -> Result<()> {
    shell("tar -cf /run/roots.tar -C / etc/ssl/certs/ca-certificates.crt")?;
    podman.output("import -q /run/roots.tar localhost/roots")?;
    Ok(())
}

/// Builds the agent's image from `deploy/Containerfile`.
pub fn build_image(podman: &Podman<'_>) -> Result<()> {
    unpack()?;
    import_roots(podman)?;
    podman.output(&format!(
        "build -q --pull-never --build-arg CERTIFICATES=localhost/roots -t {AGENT_IMAGE} \
         -f /run/unpacked/deploy/Containerfile /run/unpacked"
    ))?;
    Ok(())
}
