//! The options that turn the opt-in sources on, and say where they read.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use cgmeter_collect::sources::SourceSettings;
use cgmeter_events::Preset;
use cgmeter_model::Source;
use clap::{Args, ValueEnum};

use super::naming::directory;
use super::{MeasureArgs, StatArgs};
use crate::view::Format;
use crate::view::profile::Extras;

/// The read-only sockets of libvirt's modular daemon and of the monolithic one.
const LIBVIRT_SOCKETS: [&str; 2] =
    ["/run/libvirt/virtqemud-sock-ro", "/run/libvirt/libvirt-sock-ro"];

#[derive(Args)]
pub struct OptInArgs {
    /// What to read besides the scheduler and the PMU [default: none; with vm-profile, all]
    #[arg(long, value_enum, value_name = "LIST", value_delimiter = ',', ignore_case = true)]
    source: Vec<Source>,

    /// Where the host's /proc is mounted
    #[arg(long, value_name = "DIR", default_value = "/proc", value_parser = directory)]
    proc_root: PathBuf,

    /// libvirt's socket [default: the read-only one in /run/libvirt]
    #[arg(long, value_name = "PATH")]
    libvirt_socket: Option<PathBuf>,

    /// Where resctrl is mounted [default: fs/resctrl in sysfs]
    #[arg(long, value_name = "DIR")]
    resctrl_root: Option<PathBuf>,

    /// Make a resctrl monitoring group for each workload that has none, until the agent ends
    #[arg(long)]
    resctrl_create: bool,
}

impl StatArgs {
    /// The VM profile's optional columns, or `None` if the output is not the VM profile's CSV.
    pub fn profile(&self) -> Result<Option<Extras>> {
        let applies = self.measure.is_vm_profile() && self.format == Format::Csv;
        let Extras { with_others, with_coverage, with_pressure } = self.extras;
        ensure!(
            applies || !(with_others || with_coverage || with_pressure),
            "--with-others, --with-coverage and --with-pressure need --preset vm-profile and \
             --format csv"
        );
        Ok(applies.then_some(self.extras))
    }
}

impl MeasureArgs {
    pub fn is_vm_profile(&self) -> bool {
        self.events.preset.contains(&Preset::VmProfile)
    }

    pub(super) fn source_settings(&self) -> Result<SourceSettings> {
        let args = &self.sources;
        let sysfs_root = &self.events.tables.sysfs_root;
        let wants_all = args.source.is_empty() && self.is_vm_profile();
        let enabled = if wants_all { Source::value_variants() } else { &args.source };
        ensure!(
            !args.resctrl_create || enabled.contains(&Source::Resctrl),
            "--resctrl-create needs the source `resctrl`; add it to --source, or pass --preset vm-profile"
        );
        let sockets = match &args.libvirt_socket {
            Some(socket) => vec![socket.as_path()],
            None => LIBVIRT_SOCKETS.map(Path::new).to_vec(),
        };
        let reachable = |path| self.naming.host_root().resolve(&self.naming.on_host(path));
        Ok(SourceSettings {
            enabled: enabled.to_vec(),
            proc_root: args.proc_root.clone(),
            sysfs_root: sysfs_root.to_owned(),
            libvirt_sockets: sockets.into_iter().map(reachable).collect(),
            resctrl_root: args.resctrl_root.clone().unwrap_or(sysfs_root.join("fs/resctrl")),
            resctrl_create: args.resctrl_create,
            interval: None,
        })
    }
}
