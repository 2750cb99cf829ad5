//! Which proxy to go through. The rules are those of OpenTelemetry's Go SDK, so that the variables
//! mean to us what they mean to a Collector beside us.

use std::net::IpAddr;

use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use reqwest::Url;

use super::{Destination, Protocol};

impl Destination {
    pub fn proxy(&self) -> Option<Intercept> {
        if self.socket.is_some() {
            return None;
        }
        choose(&self.url, self.protocol, &|name| std::env::var(name).ok())
    }
}

fn choose(
    url: &Url,
    protocol: Protocol,
    env: &dyn Fn(&str) -> Option<String>,
) -> Option<Intercept> {
    let variable = |name: &str| {
        [name, &name.to_lowercase()].into_iter().filter_map(env).find(|value| !value.is_empty())
    };
    let host = url.host_str()?.trim_matches(['[', ']']);
    if host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback()) {
        return None;
    }
    // gRPC always tunnels, and so takes `HTTPS_PROXY` even without TLS.
    let is_plain = protocol == Protocol::Http && url.scheme() == "http";
    let proxy = variable(if is_plain { "HTTP_PROXY" } else { "HTTPS_PROXY" })?;

    // Unlike the matcher, Go also takes `*`, `*.domain`, and an entry that is for one port.
    let port = format!(":{}", url.port_or_known_default()?);
    let no_proxy = variable("NO_PROXY");
    let mut exceptions = Vec::new();
    for entry in no_proxy.iter().flat_map(|list| list.split(',')) {
        let entry = entry.trim().trim_start_matches("*.");
        exceptions.push(entry.strip_suffix(&port).unwrap_or(entry).trim_matches(['[', ']']));
    }
    if exceptions.contains(&"*") {
        return None;
    }
    let matcher = Matcher::builder().all(proxy).no(exceptions.join(",")).build();
    let origin = url.origin().ascii_serialization().parse().ok()?;
    matcher.intercept(&origin)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variables_mean_what_they_mean_in_go() {
        let env = |name: &str| match name {
            "http_proxy" => Some("plain:1".to_owned()),
            "HTTPS_PROXY" => Some("http://tunnel:2".to_owned()),
            "NO_PROXY" => Some("*.svc, near:4318,10.0.0.0/8,[fd00::1]:4318".to_owned()),
            _ => None,
        };
        for (url, protocol, expected) in [
            ("http://far:4318", Protocol::Http, Some("plain")),
            ("https://far:4318", Protocol::Http, Some("tunnel")),
            ("http://far:4317", Protocol::Grpc, Some("tunnel")),
            ("http://near:4317", Protocol::Grpc, Some("tunnel")),
            ("http://near:4318", Protocol::Http, None),
            ("http://otel.ops.svc", Protocol::Grpc, None),
            ("http://10.2.3.4", Protocol::Http, None),
            ("http://[fd00::1]:4318", Protocol::Http, None),
            ("http://localhost:4318", Protocol::Http, None),
            ("https://127.0.0.9", Protocol::Grpc, None),
            ("http://[::1]", Protocol::Http, None),
        ] {
            let proxy = choose(&url.parse().unwrap(), protocol, &env);
            assert_eq!(proxy.as_ref().and_then(|proxy| proxy.uri().host()), expected, "{url}");
        }
    }
}
