//! Parsers for the options' values. Each error says what is wrong with the value, and
//! quotes it only if it cannot be a secret; the caller names the setting.

use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use cgmeter_collect::workload::Filter;
use cgmeter_export::metrics;
use cgmeter_store::{Credential, Location};
use globset::Glob;
use http::{HeaderMap, HeaderName, HeaderValue};
use opentelemetry::KeyValue;
use percent_encoding::percent_decode_str;

const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

const MIN_REQUEST_BYTES: u64 = 1000;
const MIN_RECORDING_BYTES: u64 = 1_000_000;

pub fn duration(text: &str) -> Result<Duration> {
    // humantime skips spaces within a number, and would read `1 30m` as 130 minutes.
    let is_numeric = |character: char| character.is_ascii_digit() || character == '.';
    let words: Vec<_> = text.split_whitespace().collect();
    let has_split_number = words
        .windows(2)
        .any(|pair| pair[0].ends_with(is_numeric) && pair[1].starts_with(is_numeric));
    let parsed = humantime::parse_duration(text.trim()).ok().filter(|_| !has_split_number);
    let duration =
        parsed.with_context(|| format!("`{text}` is not a duration such as `500ms` or `10s`"))?;
    // No other unit has a capital.
    ensure!(!text.contains('M'), "`{text}` could mean minutes or months; write `m` or `months`");
    ensure!(duration <= YEAR, "`{text}` is longer than a year");
    Ok(duration)
}

pub fn interval(text: &str) -> Result<Duration> {
    let interval = duration(text)?;
    ensure!(interval >= Duration::from_millis(10), "`{text}` is shorter than 10ms");
    Ok(interval)
}

/// Zero means no limit, as OpenTelemetry specifies.
pub fn timeout(text: &str) -> Result<Duration> {
    duration(text).map(|limit| if limit.is_zero() { YEAR } else { limit })
}

/// A share of a CPU, or no limit.
#[derive(Clone, Copy)]
pub struct OverheadBudget(pub Option<f64>);

pub fn budget(text: &str) -> Result<OverheadBudget> {
    if text.trim().eq_ignore_ascii_case("off") {
        return Ok(OverheadBudget(None));
    }
    match text.trim().trim_end_matches('%').trim_end().parse::<f64>() {
        Ok(percent @ 0.01..=100.0) => Ok(OverheadBudget(Some(percent / 100.0))),
        _ => bail!("`{text}` is neither a percentage from 0.01% to 100% nor `off`"),
    }
}

pub fn request_bytes(text: &str) -> Result<usize> {
    let bytes = bytes_at_least(text, MIN_REQUEST_BYTES)
        .with_context(|| format!("`{text}` is not a size from 1kB up, such as `512KiB`"))?;
    Ok(bytes.try_into()?)
}

pub fn record_bytes(text: &str) -> Result<u64> {
    bytes_at_least(text, MIN_RECORDING_BYTES)
        .with_context(|| format!("`{text}` is not a size from 1MB up, such as `1GiB`"))
}

pub fn record_age(text: &str) -> Result<Duration> {
    let age = duration(text)?;
    ensure!(
        age >= Duration::from_secs(1),
        "`{text}` is shorter than 1s; leave it out for no limit"
    );
    Ok(age)
}

fn bytes_at_least(text: &str, min_bytes: u64) -> Option<u64> {
    let size: bytesize::ByteSize = text.trim().parse().ok()?;
    (size.0 >= min_bytes).then_some(size.0)
}

/// The mode of a recording's files. The group and others may read them, but only the agent may write.
pub fn record_mode(text: &str) -> Result<u32> {
    let mode = u32::from_str_radix(text.trim(), 8).ok().filter(|mode| mode & !0o044 == 0o600);
    mode.with_context(|| format!("`{text}` is not one of the modes `600`, `640`, `604` and `644`"))
}

pub fn cpu_range(text: &str) -> Result<RangeInclusive<u32>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse::<u16>(), last.trim().parse::<u16>()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first.into()..=last.into()),
        _ => bail!("`{text}` is not a CPU or a range such as `2-5`"),
    }
}

pub fn cgroup_glob(text: &str) -> Result<Glob> {
    let anchored = text.starts_with(['/', '*', '{']);
    ensure!(anchored, "`{text}` can match no cgroup, as each path starts with `/`");
    Ok(Filter::parse_glob(text)?)
}

pub fn split_glob(text: &str) -> Result<Glob> {
    cgroup_glob(text)?;
    Ok(Filter::parse_split(text)?)
}

pub fn metric_glob(text: &str) -> Result<Glob> {
    let glob = Glob::new(text)?;
    let matcher = glob.compile_matcher();
    let hosts = metrics::of_workloads().map(|metric| metrics::name_of(metric, true));
    let others = metrics::of_workloads()
        .chain(metrics::of_agent())
        .map(|metric| metrics::name_of(metric, false));
    let matches = others.chain(hosts).any(|name| matcher.is_match(&*name));
    ensure!(matches, "`{text}` matches no metric; names look like `cgmeter.sched.switches`");
    Ok(glob)
}

/// A URL, or gRPC's bare `host:port`, which gets its scheme once the protocol is known.
#[derive(Clone)]
pub struct Endpoint {
    pub url: reqwest::Url,
    pub has_scheme: bool,
    pub socket: Option<PathBuf>,
}

pub fn endpoint(text: &str) -> Result<Endpoint> {
    let text = text.trim();
    let has_scheme = text.contains("://");
    if let Some(path) = text.strip_prefix("unix://").or(text.strip_prefix("unix:")) {
        ensure!(!path.is_empty(), "the socket's path is missing");
        return Ok(Endpoint { socket: Some(path.into()), ..endpoint("http://localhost")? });
    }
    let (scheme, rest) = text.split_once("://").unwrap_or(("https", text));
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    // Kubernetes puts no brackets round the address in `http://$(NODE_IP):4318`.
    let url = match authority.rsplit_once(':') {
        Some((host, port)) if host.parse::<Ipv6Addr>().is_ok() => {
            format!("{scheme}://[{host}]:{port}{path}")
        }
        _ => format!("{scheme}://{rest}"),
    };
    let url = reqwest::Url::parse(&url).map_err(|err| anyhow!("not a URL: {err}"))?;
    ensure!(
        ["http", "https"].contains(&url.scheme()),
        "the scheme must be `http`, `https` or `unix`"
    );
    Ok(Endpoint { url, has_scheme, socket: None })
}

/// `HOST:PORT`, or `:PORT` for every address.
pub fn listen_address(text: &str) -> Result<SocketAddr> {
    let text = text.trim();
    let full = format!("{}{text}", if text.starts_with(':') { "[::]" } else { "" });
    let found = full.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    found.with_context(|| format!("`{text}` is not an address such as `127.0.0.1:9464` or `:9464`"))
}

/// A recording's path or an agent's address. Text that could be either is taken as a path, so that
/// a mistyped path is never sent over the network.
pub fn location(text: &str) -> Result<Location> {
    let first = text.trim().split('/').next().unwrap_or_default();
    let has_port = first.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    let is_file_name = [".cgmeter", ".db", ".sqlite", ".rec"].iter().any(|end| text.ends_with(end));
    let looks_like_a_path = text.starts_with(['.', '~']) || text.contains('/') || is_file_name;
    let looks_like_an_address = has_port || text.contains("://");
    if Path::new(text).exists() || (looks_like_a_path && !looks_like_an_address) {
        return Ok(Location::Path(text.into()));
    }
    Ok(Location::Agent(agent_address(text)?, Credential::None))
}

/// What was given to an agent's `--listen`, or a URL.
fn agent_address(text: &str) -> Result<reqwest::Url> {
    let text = text.trim();
    let host = if text.starts_with(':') { "127.0.0.1" } else { "" };
    let scheme = if text.contains("://") { "" } else { "http://" };
    let Endpoint { url, socket, .. } = endpoint(&format!("{scheme}{host}{text}"))?;
    ensure!(socket.is_none(), "an agent does not listen on a Unix socket");
    Ok(url)
}

pub fn headers(text: &str) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (number, pair) in (1..).zip(pairs(text)) {
        let (name, value) = pair?;
        let name = HeaderName::try_from(name).ok();
        let name = name.with_context(|| format!("entry {number} has an invalid name"))?;
        let value = HeaderValue::try_from(value).ok();
        let mut value = value.with_context(|| format!("the value of `{name}` is invalid"))?;
        value.set_sensitive(true);
        headers.try_append(name, value)?;
    }
    Ok(headers)
}

#[derive(Clone)]
pub struct Attributes(pub Vec<KeyValue>);

pub fn attributes(text: &str) -> Result<Attributes> {
    let pairs = pairs(text).map(|pair| pair.map(|(key, value)| KeyValue::new(key, value)));
    pairs.collect::<Result<_>>().map(Attributes)
}

/// OpenTelemetry's `key=value,key=value`, percent-encoded.
fn pairs(text: &str) -> impl Iterator<Item = Result<(String, String)>> {
    let entries = text.split(',').filter(|entry| !entry.trim().is_empty());
    (1..).zip(entries).map(|(number, entry)| {
        let decode = |part: &str| Some(percent_decode_str(part.trim()).decode_utf8().ok()?.into());
        let pair = entry.split_once('=').filter(|(key, _)| !key.trim().is_empty());
        let pair = pair.and_then(|(key, value)| decode(key).zip(decode(value)));
        pair.with_context(|| format!("entry {number} is not `key=value`; write a comma as %2C"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_looks_like_a_path_is_no_host() {
        let is_path = |text| matches!(location(text).unwrap(), Location::Path(_));
        let paths = [
            "/no/such",
            "./x",
            "..",
            "~/x",
            "tickets/night",
            "night.cgmeter",
            "x/",
            "/tmp/03:00",
            "src",
        ];
        assert!(paths.into_iter().all(is_path));
        let hosts =
            [":9464", "node-1", "node-1.example:9464/prefix", "[::1]:9464", "http://src/prefix"];
        assert!(!hosts.into_iter().any(is_path));
    }
}
