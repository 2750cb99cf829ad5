//! What usage is reported under: a cgroup with its names, or one of the host's own rows.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::{CgroupPath, Scope};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Workload {
    pub key: Key,
    pub kind: Cow<'static, str>,
    pub name: String,
    /// The `container.*` and `k8s.*` attributes that apply.
    pub attributes: Vec<Attribute>,
    /// How often an exporter has seen it renamed. Each name has series of its own.
    #[serde(skip)]
    pub renames: u32,
}

/// What tells workloads apart. A cgroup is known by its path, so a restarted service is the same workload.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Key {
    Cgroup(CgroupPath),
    /// The workloads that there was no room to name.
    Overflow,
    /// Work whose cgroup is unknown.
    Unattributed,
    Idle,
    /// The events that count for a whole CPU package, and belong to no cgroup.
    Package(u32),
}

pub type Attribute = (Cow<'static, str>, AttributeValue);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
pub enum AttributeValue {
    Text(String),
    List(Vec<String>),
}

impl Workload {
    /// A workload of which nothing is known but its key.
    pub fn new(key: Key) -> Self {
        let (kind, name) = match &key {
            Key::Cgroup(path) => (if path.is_root() { "root" } else { "other" }, path.name()),
            Key::Overflow => ("overflow", "overflow".to_owned()),
            Key::Unattributed => ("unattributed", "unattributed".to_owned()),
            Key::Idle => ("idle", "idle".to_owned()),
            Key::Package(id) => ("package", format!("package-{id}")),
        };
        Self { key, kind: kind.into(), name, attributes: Vec::new(), renames: 0 }
    }

    pub fn path(&self) -> Option<&CgroupPath> {
        match &self.key {
            Key::Cgroup(path) => Some(path),
            _ => None,
        }
    }

    /// Its path, or else its name in brackets, such as `[idle]`.
    pub fn id(&self) -> String {
        self.path().map_or_else(|| format!("[{}]", self.name), ToString::to_string)
    }

    /// The name to show to people. It starts with the Kubernetes namespace, if there is one.
    pub fn title(&self) -> String {
        match self.attribute("k8s.namespace.name") {
            Some(namespace) => format!("{namespace}/{}", self.name),
            None if self.path().is_some() => self.name.clone(),
            None => self.id(),
        }
    }

    pub fn attribute(&self, key: &str) -> Option<Cow<'_, str>> {
        let (_, value) = self.attributes.iter().find(|(name, _)| name == key)?;
        Some(value.text())
    }

    /// Whether it is in a pod whose name was not found.
    pub fn lacks_pod_name(&self) -> bool {
        self.attribute("cgmeter.pod.qos").is_some() && self.attribute("k8s.pod.name").is_none()
    }

    /// Whether this is the host's own time, which sums over workloads must leave out.
    pub fn is_host(&self) -> bool {
        matches!(self.key, Key::Idle | Key::Unattributed | Key::Package(_))
    }

    /// The scope of the events that this workload can have.
    pub fn scope(&self) -> Scope {
        if let Key::Package(_) = self.key { Scope::Package } else { Scope::Cpu }
    }
}

impl AttributeValue {
    /// The value as text. A list is written as JSON.
    pub fn text(&self) -> Cow<'_, str> {
        match self {
            Self::Text(text) => text.into(),
            Self::List(items) => serde_json::json!(items).to_string().into(),
        }
    }
}
