//! What a cgroup's path alone says that it is. Every rule matches a whole component,
//! since container ids also turn up in the names of mounts, monitors and slices.

mod jobs;

use std::sync::Arc;

use super::CgroupPath;

/// A container, pod, VM, job or unit, with all the cgroups that roll up to it.
#[derive(Clone, Debug)]
pub struct Identity {
    /// The topmost of its cgroups.
    pub path: CgroupPath,
    pub kind: Kind,
    pub runtime: Option<&'static str>,
    pub container_id: Option<String>,
    /// The pod that it is, or is in.
    pub pod: Option<Arc<Pod>>,
    pub unit: Option<String>,
    pub name: Option<String>,
    pub ecs_task: Option<String>,
    /// Whether `--split` has made it a workload.
    pub is_split: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Root,
    Slice,
    Service,
    Scope,
    Container,
    /// A whole pod in a virtual machine.
    Sandbox,
    Pod,
    /// A runtime's process that looks after a container from outside.
    Monitor,
    Vm,
    Job,
    Other,
}

#[derive(Debug)]
pub struct Pod {
    pub path: CgroupPath,
    /// For a static pod, the hash of its manifest, which the API server never sees.
    pub uid: String,
    pub qos: &'static str,
}

/// The hexadecimal digits in the id that most runtimes give a container.
pub const CONTAINER_ID_DIGITS: usize = 64;

/// The length of the id that BuildKit gives a step of a build.
const BUILDKIT_ID_CHARS: usize = 25;

/// The hexadecimal digits in the hash that a static pod has for a UID.
const STATIC_POD_HASH_DIGITS: usize = 32;

/// The length of a UUID in its usual form, with hyphens.
const UUID_CHARS: usize = 36;

/// What stands before a container's id, and the runtime that puts it there.
const CONTAINER_PREFIXES: [(&str, &str); 6] = [
    ("docker", "docker"),
    ("nerdctl", "containerd"),
    ("cri-containerd", "containerd"),
    ("crio", "cri-o"),
    ("libpod", "podman"),
    ("libpod-payload", "podman"),
];

/// The last component of a path, and what is above it.
struct Component<'a> {
    path: &'a CgroupPath,
    name: &'a str,
    parent: &'a str,
    grandparent: &'a str,
    /// What the parent belongs to.
    outer: &'a Identity,
}

impl Identity {
    pub fn root() -> Self {
        Self::new(CgroupPath::root(), Kind::Root)
    }

    /// The identity that begins at the cgroup at `path`, whose parent belongs to `self`. It is `None`
    /// if that cgroup is just a part of `self`. The innermost container wins.
    pub fn child(&self, path: &CgroupPath) -> Option<Self> {
        let mut names = path.as_bytes().rsplit(|byte| *byte == b'/');
        let mut next_name = || str::from_utf8(names.next().unwrap_or_default()).unwrap_or_default();
        let name = next_name();
        let parent = next_name();
        let grandparent = next_name();
        let component = Component { path, name, parent, grandparent, outer: self };
        let rules = [
            Component::pod,
            Component::container,
            Component::container_with_other_id,
            Component::monitor,
            Component::system_container,
            Component::vm,
            Component::job,
            Component::unit,
        ];
        rules.into_iter().find_map(|rule| rule(&component))
    }

    /// The workload that `--split` makes of the cgroup at `path`, whose parent belongs to `self`.
    pub fn split(&self, path: &CgroupPath) -> Self {
        let as_unit = || Self::root().child(path).filter(|identity| identity.unit.is_some());
        let own = self.child(path).or_else(as_unit).unwrap_or(Self::new(path.clone(), Kind::Other));
        Self { is_split: true, pod: own.pod.clone().or(self.pod.clone()), ..own }
    }

    pub fn of_pod(pod: &Arc<Pod>) -> Self {
        let name = pod.path.name();
        let unit = name.ends_with(".slice").then_some(name);
        Self { pod: Some(pod.clone()), unit, ..Self::new(pod.path.clone(), Kind::Pod) }
    }

    fn new(path: CgroupPath, kind: Kind) -> Self {
        Self {
            path,
            kind,
            runtime: None,
            container_id: None,
            pod: None,
            unit: None,
            name: None,
            ecs_task: None,
            is_split: false,
        }
    }

    fn named(self, name: impl Into<String>) -> Self {
        let name: String = name.into();
        Self { name: (!name.is_empty()).then_some(name), ..self }
    }
}

impl Kind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Root => "root",
            Self::Slice => "slice",
            Self::Service => "service",
            Self::Scope => "scope",
            Self::Container => "container",
            Self::Sandbox => "sandbox",
            Self::Pod => "pod",
            Self::Monitor => "monitor",
            Self::Vm => "vm",
            Self::Job => "job",
            Self::Other => "other",
        }
    }
}

impl Pod {
    /// Parses a name such as `kubepods-burstable-podUID.slice`, whose UID has `_` for `-`. Each dash
    /// in a slice's name is a level, so the slices of kind, which start with `kubelet-`, lie one deeper.
    fn of_slice(slice: &str, path: impl FnOnce() -> CgroupPath) -> Option<Arc<Self>> {
        let (levels, uid) = slice.strip_suffix(".slice")?.rsplit_once("-pod")?;
        let mut levels = levels.rsplit('-');
        let qos = qos(levels.next()?, levels.next().unwrap_or_default())?;
        let uid = uid.replace('_', "-");
        is_pod_uid(&uid).then(|| Arc::new(Self { path: path(), uid, qos }))
    }
}

impl Component<'_> {
    fn pod(&self) -> Option<Identity> {
        let by_cgroupfs = || {
            let uid = self.name.strip_prefix("pod").filter(|uid| is_pod_uid(uid))?.to_owned();
            let qos = qos(self.parent, self.grandparent)?;
            Some(Arc::new(Pod { path: self.path.clone(), uid, qos }))
        };
        let pod = Pod::of_slice(self.name, || self.path.clone()).or_else(by_cgroupfs)?;
        Some(Identity::of_pod(&pod))
    }

    fn container(&self) -> Option<Identity> {
        let (front, id) = split_id(self.stem())?;
        let runtime_of = |prefix: &str| {
            let known = CONTAINER_PREFIXES.iter().find(|(known, _)| *known == prefix);
            known.map(|(_, runtime)| *runtime)
        };
        let mut found = self.begin(Kind::Container, None);
        match (front, self.parent) {
            // Podman's pods have ids too.
            ("", "libpod_parent" | "kata_overhead") => return None,
            ("", "docker") => found.runtime = Some("docker"),
            ("", _) => {}
            ("kata_", _) => {
                found.kind = Kind::Sandbox;
                found.runtime = Some("kata");
            }
            // A runtime that was not told of systemd takes `SLICE:PREFIX:ID` for a name.
            _ if let Some((slice, prefix)) =
                front.strip_suffix(':').and_then(|front| front.split_once(':')) =>
            {
                found.runtime = Some(runtime_of(prefix)?);
                found.pod = Pod::of_slice(slice, || slice_path(slice)).or(found.pod);
            }
            _ => found.runtime = Some(runtime_of(front.strip_suffix('-')?)?),
        }
        if front == "libpod-payload-" {
            found.unit.clone_from(&self.outer.unit);
        }
        let task = match self.grandparent {
            "ecs" => Some(self.parent),
            _ => between(self.parent, "ecstasks-", ".slice"),
        };
        found.ecs_task = task.map(str::to_owned);
        Some(Identity { container_id: Some(id.to_owned()), name: found.ecs_task.clone(), ..found })
    }

    /// Fargate, BuildKit and Cloud Foundry's Garden, whose ids are not 64 hexadecimal digits.
    fn container_with_other_id(&self) -> Option<Identity> {
        let mut found = self.begin(Kind::Container, None);
        let mut id = self.stem();
        let in_task = id.strip_prefix(self.parent).and_then(|rest| rest.strip_prefix('-'));
        if self.grandparent == "ecs" && in_task.is_some_and(is_number) {
            found.ecs_task = Some(self.parent.to_owned());
        } else if let Some(step) = self.buildkit_step() {
            found.runtime = Some("docker");
            id = step;
        } else if [self.parent, self.grandparent].contains(&"garden") && is_garden_handle(id) {
            found.runtime = Some("garden");
        } else {
            return None;
        }
        Some(Identity { container_id: Some(id.to_owned()), ..found })
    }

    /// The id of the step of a Docker build that this cgroup runs, if it runs one.
    fn buildkit_step(&self) -> Option<&str> {
        let stem = self.stem();
        let step = stem.rsplit([':', '-']).next()?;
        let is_id = step.len() == BUILDKIT_ID_CHARS
            && step.bytes().all(|byte| byte.is_ascii_digit() || byte.is_ascii_lowercase());
        if !is_id {
            return None;
        }
        let front = stem.trim_end_matches(step).trim_end_matches([':', '-']);
        (self.parent == "buildkit" || front.ends_with("docker")).then_some(step)
    }

    fn monitor(&self) -> Option<Identity> {
        let runtime = match split_id(self.stem()) {
            Some(("libpod-conmon-", _)) => "podman",
            Some(("crio-conmon-", _)) => "cri-o",
            Some(("", _)) if self.parent == "kata_overhead" => "kata",
            None if self.name == "conmon"
                && [self.parent, self.grandparent].contains(&"libpod_parent") =>
            {
                "podman"
            }
            _ => return None,
        };
        Some(self.begin(Kind::Monitor, Some(runtime)))
    }

    /// LXC, Incus and systemd-nspawn, which NixOS starts under a name of its own.
    fn system_container(&self) -> Option<Identity> {
        for (prefix, kind) in [("lxc.payload", Kind::Container), ("lxc.monitor", Kind::Monitor)] {
            // Before version 4, the name was a level of its own.
            let is_old_layout =
                self.parent == prefix || (self.parent == "lxc" && kind == Kind::Container);
            let name = match self.name.strip_prefix(prefix).and_then(|rest| rest.strip_prefix('.'))
            {
                Some(name) => name,
                None if is_old_layout => self.name,
                None => continue,
            };
            if !name.is_empty() {
                return Some(self.begin(kind, Some("lxc")).named(name));
            }
        }
        let kind = match self.name {
            "payload" => Kind::Container,
            "supervisor" => Kind::Monitor,
            _ => return None,
        };
        // Started from a shell, a machine has a scope and no service.
        let is_machine_scope =
            self.grandparent == "machine.slice" && self.outer.kind == Kind::Scope;
        let scope = if is_machine_scope { self.parent.strip_suffix(".scope") } else { None };
        let name = between(self.parent, "systemd-nspawn@", ".service")
            .or(between(self.parent, "container@", ".service"))
            .or(scope.map(|scope| scope.strip_prefix("machine-").unwrap_or(scope)))?;
        let found = self.begin(kind, Some("systemd-nspawn")).named(unescape(name));
        Some(Identity { unit: Some(self.parent.to_owned()), ..found })
    }

    /// Proxmox, and libvirt, whose domains can be containers too.
    fn vm(&self) -> Option<Identity> {
        if self.parent == "qemu.slice" {
            let id = self.name.strip_suffix(".scope").filter(|id| is_number(id))?;
            return Some(self.begin(Kind::Vm, Some("proxmox")).named(id));
        }
        let scope = between(self.name, "machine-", ".scope").map(unescape);
        let (driver, machine) = match &scope {
            Some(scope) => scope.split_once('-')?,
            None => {
                let (machine, driver) = self.name.rsplit_once(".libvirt-")?;
                (driver, between(machine, &format!("{driver}-"), "").unwrap_or(machine))
            }
        };
        let found = match driver {
            "qemu" => self.begin(Kind::Vm, Some("libvirt-qemu")),
            "lxc" => self.begin(Kind::Container, Some("libvirt-lxc")),
            _ => return None,
        };
        let numbered = machine.split_once('-').filter(|(number, _)| is_number(number));
        Some(found.named(numbered.map_or(machine, |(_, name)| name)))
    }

    /// The last rule. A cgroup that no other rule knows is a systemd unit or a plain cgroup, unless
    /// it is a part of the workload above it.
    fn unit(&self) -> Option<Identity> {
        let unit = split_unit(self.name);
        let stands_alone = match self.outer.kind {
            Kind::Other if self.outer.is_split => false,
            Kind::Root | Kind::Slice | Kind::Other => true,
            // A user's own systemd is a service that holds units.
            Kind::Service => unit.is_some() && self.parent.starts_with("user@"),
            _ => false,
        };
        if !stands_alone {
            return None;
        }
        Some(match unit {
            None | Some((_, Kind::Other)) => self.begin(Kind::Other, None),
            Some((stem, kind)) => self.begin(kind, None).named(unescape(stem)),
        })
    }

    /// A new identity whose topmost cgroup is this one.
    fn begin(&self, kind: Kind, runtime: Option<&'static str>) -> Identity {
        let unit = split_unit(self.name).map(|_| self.name.to_owned());
        let pod = self.outer.pod.clone();
        Identity { runtime, pod, unit, ..Identity::new(self.path.clone(), kind) }
    }

    /// The name as the cgroupfs driver would have it.
    fn stem(&self) -> &str {
        self.name.strip_suffix(".scope").unwrap_or(self.name)
    }
}

/// A pod's class, from the two levels above it. Guaranteed pods have no level of their own.
fn qos(parent: &str, grandparent: &str) -> Option<&'static str> {
    match (grandparent, parent) {
        (_, "kubepods") => Some("guaranteed"),
        ("kubepods", "burstable") => Some("burstable"),
        ("kubepods", "besteffort") => Some("besteffort"),
        _ => None,
    }
}

/// Where systemd keeps a slice: `a-b.slice` is `/a.slice/a-b.slice`.
fn slice_path(slice: &str) -> CgroupPath {
    let above = slice.match_indices('-').map(|(end, _)| format!("{}.slice", &slice[..end]));
    above.fold(CgroupPath::root(), |path, name| path.join(name.as_bytes())).join(slice.as_bytes())
}

fn split_unit(name: &str) -> Option<(&str, Kind)> {
    let (stem, suffix) = name.rsplit_once('.').filter(|(stem, _)| !stem.is_empty())?;
    match suffix {
        "slice" => Some((stem, Kind::Slice)),
        "service" => Some((stem, Kind::Service)),
        "scope" => Some((stem, Kind::Scope)),
        "mount" | "socket" | "swap" => Some((stem, Kind::Other)),
        _ => None,
    }
}

/// Undoes systemd's `\xNN`, unless the result would not be text.
fn unescape(name: &str) -> String {
    let mut parts = name.split(r"\x");
    let mut bytes = parts.next().unwrap_or_default().as_bytes().to_vec();
    for part in parts {
        let escape = part.split_at_checked(2).filter(|(digits, _)| is_hex(digits, 2));
        let Some((digits, rest)) = escape else { return name.to_owned() };
        bytes.extend(u8::from_str_radix(digits, 16));
        bytes.extend(rest.bytes());
    }
    String::from_utf8(bytes).unwrap_or_else(|_| name.to_owned())
}

/// Splits off the container id that `name` ends with.
fn split_id(name: &str) -> Option<(&str, &str)> {
    let (front, id) = name.split_at_checked(name.len().checked_sub(CONTAINER_ID_DIGITS)?)?;
    is_hex(id, CONTAINER_ID_DIGITS).then_some((front, id))
}

fn between<'a>(text: &'a str, prefix: &str, suffix: &str) -> Option<&'a str> {
    text.strip_prefix(prefix)?.strip_suffix(suffix).filter(|middle| !middle.is_empty())
}

/// Whether `text` is a UUID, or the first 28 characters of one.
fn is_garden_handle(text: &str) -> bool {
    is_uuid(text) || is_uuid(&format!("{text}00000000"))
}

fn is_pod_uid(text: &str) -> bool {
    is_uuid(text) || is_hex(text, STATIC_POD_HASH_DIGITS)
}

pub fn is_uuid(text: &str) -> bool {
    text.len() == UUID_CHARS && uuid::Uuid::try_parse(text).is_ok()
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|digit| digit.is_ascii_digit())
}

#[cfg(test)]
mod tests;
