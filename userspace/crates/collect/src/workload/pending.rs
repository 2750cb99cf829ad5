//! A workload whose names may still be on their way. Back ends start a new series when
//! an attribute changes, so a [`Workload`] is made once, and later names are ignored unless a user
//! renames the container.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cgmeter_model::{Attribute, AttributeValue, CgroupPath, Key, Workload};

use super::identity::{CONTAINER_ID_DIGITS, Identity, Kind, is_uuid};

/// How much of a container's id stands for its name, as in `docker ps`.
const SHORT_ID_DIGITS: usize = 12;

/// Shared between the collector and the threads that look names up. Its lock is never
/// held over I/O, so that they cannot delay the collector.
pub struct PendingWorkload {
    pub path: CgroupPath,
    pub identity: Arc<Identity>,
    lookup: Mutex<Lookup>,
}

#[derive(Default)]
struct Lookup {
    names: Names,
    /// A bit for each source that has yet to give a final reply.
    awaited: u64,
    deadline_mono_ns: u64,
    /// Whether usage is waiting to be reported, which fixes the deadline.
    wanted: bool,
    workload: Option<Arc<Workload>>,
}

/// What the kubelet or a runtime calls a workload.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Names {
    /// The namespace, then the name.
    pub pod: Option<(String, String)>,
    /// Its name in the pod's specification.
    pub pod_container: Option<String>,
    /// Its name in Docker or Podman.
    pub container: Option<String>,
    pub image: Option<String>,
    /// Whether it is the container that holds a pod's namespaces.
    pub is_sandbox: bool,
    pub labels: Vec<Attribute>,
}

/// One source's answer about one workload.
#[derive(Debug, PartialEq)]
pub enum Reply {
    /// The source may know more soon.
    SoFar(Names),
    /// The source will know no more, but another may.
    Final(Names),
    /// The source runs the workload, so no other has anything to add.
    Whole(Names),
}

impl Reply {
    /// The container's name in Docker or Podman, which a user can change.
    pub fn container_name(&self) -> Option<&str> {
        let (Self::SoFar(names) | Self::Final(names) | Self::Whole(names)) = self;
        names.container.as_deref()
    }
}

impl PendingWorkload {
    pub fn new(path: CgroupPath, identity: Arc<Identity>) -> Self {
        Self { path, identity, lookup: Mutex::default() }
    }

    #[cfg(test)]
    pub fn at(path: &str) -> Self {
        Self::new(path.into(), Arc::new(Identity::root().split(&path.into())))
    }

    pub fn key(&self) -> Key {
        Key::Cgroup(self.path.clone())
    }

    /// The workload, or `None` while its names are worth waiting for.
    pub fn workload(&self, now_mono_ns: u64) -> Option<Arc<Workload>> {
        let lookup = &mut *self.lookup();
        lookup.wanted = true;
        if lookup.awaited != 0 && now_mono_ns < lookup.deadline_mono_ns {
            return None;
        }
        lookup.awaited = 0;
        Some(lookup.workload.get_or_insert_with(|| self.describe(&lookup.names).into()).clone())
    }

    /// Starts to wait for the `sources` whose bits are set. Returns false if it is too
    /// late for that.
    pub fn expect(&self, sources: u64, deadline_mono_ns: u64) -> bool {
        let mut lookup = self.lookup();
        if lookup.wanted {
            return false;
        }
        lookup.awaited = sources;
        lookup.deadline_mono_ns = deadline_mono_ns;
        true
    }

    /// Gives the container a name. If it had another, the workload starts new series under this one.
    pub(super) fn rename(&self, name: &str) {
        let Lookup { names, workload, .. } = &mut *self.lookup();
        let Some(old) = workload.as_ref() else {
            names.container = Some(name.to_owned());
            return;
        };
        if old.attribute("container.name").is_some_and(|old| old != name) {
            names.container = Some(name.to_owned());
            *workload = Some(self.describe(names).into());
        }
    }

    pub(super) fn awaits(&self, source: u64, now_mono_ns: u64) -> bool {
        let lookup = self.lookup();
        lookup.awaited & source != 0 && now_mono_ns < lookup.deadline_mono_ns
    }

    pub(super) fn add_reply(&self, source: u64, reply: Reply) {
        let (more, answered) = match reply {
            Reply::SoFar(names) => (names, 0),
            Reply::Final(names) => (names, source),
            Reply::Whole(names) => (names, u64::MAX),
        };
        let Lookup { names, awaited, .. } = &mut *self.lookup();
        *awaited &= !answered;
        names.pod = more.pod.or(names.pod.take());
        names.pod_container = more.pod_container.or(names.pod_container.take());
        names.container = more.container.or(names.container.take());
        names.image = more.image.or(names.image.take());
        names.is_sandbox |= more.is_sandbox;
        if !more.labels.is_empty() {
            names.labels = more.labels;
        }
    }

    fn lookup(&self) -> MutexGuard<'_, Lookup> {
        self.lookup.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn describe(&self, names: &Names) -> Workload {
        let Identity { kind, runtime, container_id, pod, unit, ecs_task, .. } = &*self.identity;
        let (image, tag) = names.image.as_deref().and_then(split_image).unzip();
        let (namespace, pod_name) =
            names.pod.as_ref().map(|(namespace, name)| (namespace.as_str(), name.as_str())).unzip();
        let runtime_key = match kind {
            Kind::Container | Kind::Sandbox => "container.runtime.name",
            _ => "cgmeter.workload.runtime",
        };
        // Such a unit would add a hundred bytes to every series, and say nothing.
        let repeats_an_id =
            |unit: &str| pod.is_some() || container_id.as_ref().is_some_and(|id| unit.contains(id));
        let texts = [
            ("container.id", container_id.as_deref()),
            ("container.name", names.container.as_deref()),
            ("container.image.name", image),
            (runtime_key, *runtime),
            ("k8s.namespace.name", namespace),
            ("k8s.pod.name", pod_name),
            // A static pod's hash would match nothing in the API server.
            ("k8s.pod.uid", pod.as_ref().map(|pod| &*pod.uid).filter(|uid| is_uuid(uid))),
            ("k8s.container.name", names.pod_container.as_deref()),
            ("cgmeter.pod.qos", pod.as_ref().map(|pod| pod.qos)),
            ("cgmeter.systemd.unit", unit.as_deref().filter(|unit| !repeats_an_id(unit))),
            ("aws.ecs.task.id", ecs_task.as_deref()),
        ];
        let known = |(key, text): (&'static str, Option<&str>)| {
            Some((key.into(), AttributeValue::Text(text?.into())))
        };
        let mut attributes: Vec<_> = texts.into_iter().filter_map(known).collect();
        if let Some(tag) = tag.flatten() {
            let tags = AttributeValue::List(vec![tag.to_owned()]);
            attributes.push(("container.image.tags".into(), tags));
        }
        attributes.extend(names.labels.iter().cloned());
        let kind = kind.as_str().into();
        let name = self.name(names);
        Workload { key: self.key(), kind, name, attributes, renames: 0 }
    }

    fn name(&self, names: &Names) -> String {
        let Identity { path, kind, container_id, pod, name, .. } = &*self.identity;
        let is_sandbox = names.is_sandbox || *kind == Kind::Sandbox;
        let sandbox = (is_sandbox && names.pod.is_some()).then_some("sandbox");
        let own = names
            .pod_container
            .as_deref()
            .or(sandbox)
            .or(names.container.as_deref())
            .or(name.as_deref())
            .or(container_id.as_deref().map(short_id));
        match (&names.pod, own, pod) {
            (Some((_, pod)), None, _) if *kind == Kind::Pod => pod.clone(),
            (Some((_, pod)), None, _) if self.identity.is_split => format!("{pod}/{}", path.name()),
            (Some((_, pod)), own, _) => format!("{pod}/{}", own.unwrap_or(kind.as_str())),
            (None, None, Some(pod)) if *kind == Kind::Pod => pod.uid.clone(),
            (None, own, _) => own.map_or_else(|| path.name(), str::to_owned),
        }
    }
}

/// The start of a container's id. An id of an unusual length stays whole, as those can differ only
/// at their ends.
fn short_id(id: &str) -> &str {
    if id.len() == CONTAINER_ID_DIGITS { id.get(..SHORT_ID_DIGITS).unwrap_or(id) } else { id }
}

/// An image's name and tag. A bare digest has neither.
fn split_image(reference: &str) -> Option<(&str, Option<&str>)> {
    let named = reference.split('@').next().filter(|named| !named.is_empty())?;
    match named.rsplit_once(':') {
        Some(("sha256", _)) => None,
        // A colon before a slash is a registry's port.
        Some((name, tag)) if !tag.contains('/') => Some((name, Some(tag))),
        _ => Some((named, None)),
    }
}

#[cfg(test)]
impl PendingWorkload {
    pub fn of(path: &str) -> Arc<Self> {
        let identity = Identity::of(path);
        Arc::new(Self::new(identity.path.clone(), identity.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONTAINER: &str = "/kubepods/burstable/podUID/ID";

    fn in_pod(container: Option<&str>) -> Names {
        let pod = Some(("shop".to_owned(), "web-0".to_owned()));
        Names { pod, pod_container: container.map(str::to_owned), ..Names::default() }
    }

    fn name(pending: &PendingWorkload, now_ns: u64) -> Option<String> {
        pending.workload(now_ns).map(|workload| workload.name.clone())
    }

    #[test]
    fn a_workload_has_the_best_name_that_is_known() {
        let check = |path, names, expected| {
            let pending = PendingWorkload::of(path);
            pending.add_reply(1, Reply::Final(names));
            assert_eq!(name(&pending, 0).as_deref(), Some(expected));
        };
        let docker = |name: &str| Names { container: Some(name.to_owned()), ..Names::default() };
        check(CONTAINER, Names::default(), "0123456789ab");
        check(CONTAINER, in_pod(Some("app")), "web-0/app");
        check(CONTAINER, Names { is_sandbox: true, ..in_pod(None) }, "web-0/sandbox");
        check("/kubepods/podUID/kata_ID", in_pod(None), "web-0/sandbox");
        check("/kubepods/podUID/kata_ID", Names::default(), "0123456789ab");
        check("/kubepods/podUID/crio-conmon-ID", in_pod(None), "web-0/monitor");
        check("/kubepods/podUID", in_pod(None), "web-0");
        check("/kubepods/podUID", Names::default(), "11111111-2222-3333-4444-555555555555");
        check("/docker/ID", docker("redis"), "redis");
        check("/docker/ID", docker("sandbox"), "sandbox");
        check("/podruntime/kubelet", Names::default(), "kubelet");
    }

    #[test]
    fn a_workload_waits_for_every_source_unless_its_runtime_has_answered() {
        let pending = PendingWorkload::of(CONTAINER);
        pending.expect(0b111, 100);
        pending.add_reply(0b001, Reply::Final(in_pod(Some("app"))));
        assert_eq!(name(&pending, 0), None);
        pending.add_reply(0b010, Reply::Whole(Names::default()));
        assert_eq!(name(&pending, 0).as_deref(), Some("web-0/app"));
    }

    #[test]
    fn the_deadline_settles_a_workload_for_good() {
        let pending = PendingWorkload::of(CONTAINER);
        pending.expect(1, 100);
        pending.add_reply(1, Reply::SoFar(in_pod(None)));
        assert_eq!(name(&pending, 99), None);
        assert!(!pending.expect(1, 200), "usage is waiting");
        assert_eq!(name(&pending, 100).as_deref(), Some("web-0/0123456789ab"));
        pending.add_reply(1, Reply::Whole(in_pod(Some("late"))));
        assert_eq!(name(&pending, 0).as_deref(), Some("web-0/0123456789ab"));
    }

    #[test]
    fn only_another_name_renames_a_container() {
        let pending = PendingWorkload::of("/docker/ID");
        pending
            .add_reply(1, Reply::Whole(Names { container: Some("a".into()), ..Names::default() }));
        let renamed = |name| {
            pending.rename(name);
            pending.workload(0).unwrap()
        };
        let [first, same, other] = ["a", "a", "b"].map(renamed);
        assert!(Arc::ptr_eq(&first, &same) && other.name == "b");
    }

    #[test]
    fn a_static_pod_has_no_uid() {
        let pending = PendingWorkload::of("/kubepods/pod848c5eaeb3c122b88e4db0487558cc04");
        let attributes = &pending.workload(0).unwrap().attributes;
        assert_eq!(
            *attributes,
            [("cgmeter.pod.qos".into(), AttributeValue::Text("guaranteed".into()))]
        );
    }

    #[test]
    fn a_unit_is_given_unless_it_is_named_after_an_id() {
        let unit = |path| {
            let workload = PendingWorkload::of(path).workload(0).unwrap();
            workload.attribute("cgmeter.systemd.unit").map(String::from)
        };
        assert_eq!(unit("/web.service/libpod-payload-ID").unwrap(), "web.service");
        assert_eq!([unit("/libpod-ID.scope"), unit("/kubepods-podU_ID.slice")], [None, None]);
    }

    #[test]
    fn an_image_is_split_at_its_tag_and_not_its_port_or_digest() {
        assert_eq!(split_image("r:5000/a/b:1.2@sha256:ab"), Some(("r:5000/a/b", Some("1.2"))));
        assert_eq!(split_image("r:5000/a@sha256:ab"), Some(("r:5000/a", None)));
        assert_eq!(split_image("redis"), Some(("redis", None)));
        assert_eq!([split_image("sha256:ab"), split_image("")], [None, None]);
    }
}
