//! Asks the kubelet's log directories and the container runtimes what things are called.
//!
//! Each source has a thread of its own, so one that hangs holds up neither the others
//! nor the collector, which only ever puts a [`PendingWorkload`] into a queue.

mod cri;
mod docker;
mod kubelet;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak, mpsc as std_mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use cgmeter_model::{Attribute, AttributeValue};
use log::{debug, info, warn};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, timeout};

use super::HostRoot;
use super::identity::Identity;
use super::pending::{PendingWorkload, Reply};
use crate::probe::mono_ns;

/// The pause after each round of lookups, which bounds the load on a runtime.
const PAUSE: Duration = Duration::from_millis(50);

/// A source is asked again after a pause that doubles up to this, or when a new workload comes.
const LONGEST_PAUSE: Duration = Duration::from_millis(400);

/// How often to ask Docker or Podman whether its containers have been renamed.
const RENAME_PERIOD: Duration = Duration::from_secs(10);

/// Workloads beyond this many in a source's queue go without its names.
const QUEUE: usize = 1 << 16;

const MAX_RESPONSE_BYTES: usize = 16 << 20;

#[derive(Clone, Default)]
pub struct Naming {
    /// At most 64, as each has a bit in a [`PendingWorkload`].
    pub sources: Vec<NameSource>,
    /// The keys of the labels to turn into attributes.
    pub labels: Vec<String>,
    /// How long after its cgroup is made a workload may wait for its names.
    pub wait: Duration,
    pub host_root: HostRoot,
}

#[derive(Clone)]
pub enum NameSource {
    /// The host's `/var/log`.
    Kubelet(PathBuf),
    /// A socket of Docker's API, which Podman serves too.
    Docker(PathBuf),
    Cri(PathBuf),
}

pub struct Namer {
    queues: Vec<(NameSource, mpsc::Sender<Arc<PendingWorkload>>)>,
    wait_ns: u64,
    last_deadline_mono_ns: u64,
    /// Disconnects when every thread has ended.
    threads: std_mpsc::Receiver<()>,
}

impl Namer {
    pub fn start(naming: &Naming) -> Result<Self> {
        let (alive, threads) = std_mpsc::channel();
        let mut queues = Vec::new();
        for (index, source) in naming.sources.iter().enumerate() {
            let (sender, queue) = mpsc::channel(QUEUE);
            queues.push((source.clone(), sender));
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let naming = naming.clone();
            let alive = alive.clone();
            thread::Builder::new().name("names".to_owned()).spawn(move || {
                runtime.block_on(serve(&naming, index, queue));
                drop(alive);
            })?;
        }
        let wait_ns = naming.wait.as_nanos() as u64;
        Ok(Self { queues, wait_ns, last_deadline_mono_ns: 0, threads })
    }

    /// Has the sources that may know `pending` look it up. It never blocks.
    pub fn ask(&mut self, pending: Arc<PendingWorkload>) {
        // A bit for each source that is asked, and a place in its queue.
        let mut sources = 0;
        let mut permits = Vec::new();
        for (index, (source, queue)) in self.queues.iter().enumerate() {
            if source.may_know(&pending.identity)
                && let Ok(permit) = queue.try_reserve()
            {
                sources |= 1 << index;
                permits.push(permit);
            }
        }
        let deadline_mono_ns = mono_ns() + self.wait_ns;
        if sources != 0 && pending.expect(sources, deadline_mono_ns) {
            self.last_deadline_mono_ns = deadline_mono_ns;
            for permit in permits {
                permit.send(pending.clone());
            }
        }
    }

    /// Gives each source one last round of lookups, and waits for those until the latest deadline of
    /// any workload.
    pub fn finish(&mut self) {
        self.queues.clear();
        let left = Duration::from_nanos(self.last_deadline_mono_ns.saturating_sub(mono_ns()));
        // Nothing is ever sent, and either error means that the wait is over.
        let _ = self.threads.recv_timeout(left);
    }
}

impl NameSource {
    /// Checks that the source can be reached, and says so in words. It is `None` for the kubelet on
    /// a host that has none.
    pub fn reach(&self, root: &HostRoot) -> Option<Result<String>> {
        let path = &root.resolve(self.path());
        let (path, reached) = match self {
            Self::Kubelet(_) => {
                let dirs = ["pods", "containers"].map(|name| root.resolve(&path.join(name)));
                let dir = dirs.into_iter().find(|dir| dir.exists())?;
                (dir.clone(), dir.read_dir().map(drop))
            }
            _ => (path.to_owned(), try_connect(path)),
        };
        let path = path.display();
        let reached = reached.map(|()| format!("taken from {path}"));
        Some(reached.with_context(|| format!("containers may go by their ids without {path}")))
    }

    fn path(&self) -> &Path {
        let (Self::Kubelet(path) | Self::Docker(path) | Self::Cri(path)) = self;
        path
    }

    fn may_know(&self, identity: &Identity) -> bool {
        match self {
            Self::Kubelet(_) => identity.pod.is_some(),
            Self::Docker(_) => {
                identity.container_id.is_some()
                    && matches!(identity.runtime, None | Some("docker" | "podman"))
            }
            Self::Cri(_) => identity.pod.is_some() || identity.container_id.is_some(),
        }
    }

    /// One reply for each of `wanted`, in order.
    async fn look_up(&self, wanted: &[&Identity], naming: &Naming) -> Result<Vec<Reply>> {
        let path = naming.host_root.resolve(self.path());
        match self {
            Self::Kubelet(_) => kubelet::look_up(&naming.host_root, &path, wanted),
            Self::Docker(_) => docker::look_up(&path, wanted, naming).await,
            Self::Cri(_) => cri::look_up(&path, wanted, naming).await,
        }
    }
}

/// Connects without waiting, as a runtime that hangs must not hang us.
fn try_connect(path: &Path) -> io::Result<()> {
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::NONBLOCK, None)?;
    Ok(net::connect(socket, &SocketAddrUnix::new(path)?)?)
}

impl Naming {
    /// The chosen ones among `labels`, as attributes whose keys start with `prefix`.
    fn chosen(&self, prefix: &str, labels: &HashMap<String, String>) -> Vec<Attribute> {
        let present = self.labels.iter().filter_map(|key| labels.get_key_value(key));
        let attribute = |(key, value): (&String, &String)| {
            (format!("{prefix}.{key}").into(), AttributeValue::Text(value.clone()))
        };
        present.map(attribute).collect()
    }
}

/// A source's thread: rounds of lookups, for as long as any workload waits for it.
async fn serve(naming: &Naming, index: usize, mut queue: mpsc::Receiver<Arc<PendingWorkload>>) {
    let source = &naming.sources[index];
    let bit = 1 << index;
    let place = source.path().display();
    let mut pending = Vec::new();
    let mut pause = PAUSE;
    let mut failing = false;
    let mut renamable = Vec::new();
    let mut renames = tokio::time::interval(RENAME_PERIOD);
    renames.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let idle = pending.is_empty();
        tokio::select! {
            _ = renames.tick(), if idle && !renamable.is_empty() => {
                follow_renames(source, naming, &mut renamable).await;
            }
            _ = queue.recv_many(&mut pending, QUEUE) => pause = PAUSE,
            () = tokio::time::sleep(pause), if !idle => pause = LONGEST_PAUSE.min(2 * pause),
        }
        let last = queue.is_closed() && queue.is_empty();
        let now_mono_ns = mono_ns();
        pending.retain(|workload| workload.awaits(bit, now_mono_ns));
        if !pending.is_empty() {
            let wanted: Vec<_> = pending.iter().map(|workload| &*workload.identity).collect();
            let replies = timeout(naming.wait, source.look_up(&wanted, naming)).await;
            match replies.ok().context("no answer within --name-wait").flatten() {
                Ok(replies) => {
                    debug!("asked {place} about {} workloads", replies.len());
                    for (workload, reply) in pending.iter().zip(replies) {
                        if reply.container_name().is_some() {
                            renamable.push(Arc::downgrade(workload));
                        }
                        workload.add_reply(bit, reply);
                    }
                    if failing {
                        failing = false;
                        info!("{place} gives names again");
                    }
                }
                Err(err) if !failing => {
                    failing = true;
                    let cause = err.root_cause();
                    warn!("no names from {place}: {cause}; new containers may go by their ids");
                }
                Err(err) => debug!("no names from {place}: {err:#}"),
            }
            if !last {
                tokio::time::sleep(PAUSE).await;
            }
        }
        if last {
            return;
        }
    }
}

/// Asks again about the containers that still exist. A failure only leaves their names as they are.
async fn follow_renames(
    source: &NameSource,
    naming: &Naming,
    known: &mut Vec<Weak<PendingWorkload>>,
) {
    let live: Vec<_> = known.iter().filter_map(Weak::upgrade).collect();
    *known = live.iter().map(Arc::downgrade).collect();
    let wanted: Vec<_> = live.iter().map(|workload| &*workload.identity).collect();
    if let Ok(Ok(replies)) = timeout(naming.wait, source.look_up(&wanted, naming)).await {
        for (workload, reply) in live.iter().zip(replies) {
            if let Some(name) = reply.container_name() {
                workload.rename(name);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn a_runtime_that_hangs_hides_nothing_that_the_kubelet_knows() {
        let dir = tempfile::tempdir().unwrap();
        let socket = dir.path().join("socket");
        let _never_accepts = UnixListener::bind(&socket).unwrap();
        let pending = PendingWorkload::of("/kubepods/podUID");
        let uid = &pending.identity.pod.as_ref().unwrap().uid;
        let sources = vec![NameSource::Cri(socket), NameSource::Kubelet(dir.path().to_owned())];
        let naming = Naming { sources, wait: Duration::from_secs(600), ..Naming::default() };
        fs::create_dir(dir.path().join("pods")).unwrap();

        let mut namer = Namer::start(&naming).unwrap();
        namer.ask(pending.clone());
        fs::create_dir(dir.path().join(format!("pods/shop_web-0_{uid}"))).unwrap();
        while pending.awaits(0b10, mono_ns()) {
            thread::sleep(Duration::from_millis(5));
        }
        assert_eq!(pending.workload(mono_ns()), None);
        assert_eq!(pending.workload(u64::MAX).unwrap().name, "web-0");
    }
}
