//! The lab: the programs, kernels and builds that the end-to-end tests need.
//!
//! A test asks for each part by name, over a socket, and gets its path. A part is set up when it is
//! first asked for, so a filtered run fetches and builds only what its tests use. That happens here
//! and not in the test, which runs as root and often in a network namespace of its own.
//! A run of the whole lab first sets up its usual parts side by side, which is faster.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result, bail};
use xshell::{Shell, cmd};

use crate::debian::{self, Archive};
use crate::target::{self, Profile, Target};
use crate::{bpf, cache, collector, dist, kernels, libvirt};

const RELEASED: &str = "c143a7d";
const ROTEL: &str = "0.0.1a15";

/// From conda-forge, as Debian has neither Helm nor Kubernetes's servers.
const KUBERNETES: [&str; 3] = ["kubernetes-helm=4.2", "kubernetes-server=1.34", "etcd=3.4"];
const KUBELET: &str = "kubernetes-node=1.34";

const GRAFANA_SCHEMA: [&str; 3] =
    ["@grafana/schema@13.2", "ts-json-schema-generator@2.4", "ajv-cli@5"];

/// What QEMU links with, and what packs a guest's files.
const QEMU_NEEDS: &str = "cpio libaio1 libbpf1 libcapstone4 libfdt1 libfuse3-3 libglib2.0-0 libgnutls30 \
    libibverbs1 libjpeg62-turbo libnuma1 libpixman-1-0 libpmem1 libpng16-16 librdmacm1 \
    libsasl2-2 libseccomp2 libslirp0 liburing2 libvdeplug2";

/// What the lab's tier uses. The first few must be compiled, and the rest are downloaded meanwhile.
/// A part that is missing here costs only time, as it is set up when a test asks for it.
const USUAL_PARTS: [&str; 25] = [
    "binaries/arm64",
    "collector",
    "qemu",
    "kernel/amd64-6.1",
    "kernel/amd64-6.1-devices",
    "kernel/amd64-6.12",
    "kernel/amd64-latest-devices",
    "kernel/arm64-6.1",
    "busybox/amd64",
    "busybox/arm64",
    "chromedriver",
    "containerd",
    "curl",
    "fio",
    "helm",
    "libvirt",
    "mkfs.ext4",
    "podman",
    "prometheus",
    "redis-benchmark",
    "rotel",
    "strace",
    "systemd-analyze",
    "tmux",
    "victoria-metrics",
];

/// Enough that downloads go on while the parts that must be compiled hold theirs.
const PREPARING_THREADS: usize = 4;

/// Sets up the usual parts, and meanwhile checks the BPF programs against their sources.
pub fn prepare(sh: &Shell, profile: Profile) -> Result<()> {
    let queue = Mutex::new(USUAL_PARTS.into_iter());
    let next = || queue.lock().expect("nothing panics while it holds this").next();
    thread::scope(|scope| {
        let start = |sh: Shell| {
            scope.spawn(move || {
                while let Some(name) = next() {
                    part(&sh, name, profile).with_context(|| format!("cannot set up {name}"))?;
                }
                anyhow::Ok(())
            })
        };
        let threads = Vec::from_iter((0..PREPARING_THREADS).map(|_| start(sh.clone())));
        bpf::clippy(sh)?;
        bpf::verify(sh)?;
        for thread in threads {
            thread.join().expect("a thread panicked")?;
        }
        Ok(())
    })
}

/// Answers at `socket` until xtask exits: with a path, or else with the reason that there is none.
pub fn serve(sh: &Shell, socket: &Path, profile: Profile) -> Result<()> {
    let sh = sh.clone();
    let listener = UnixListener::bind(socket)?;
    thread::spawn(move || {
        let mut answers = HashMap::new();
        for mut test in listener.incoming().flatten() {
            let Some(Ok(name)) = BufReader::new(&test).lines().next() else { continue };
            let answer =
                answers.entry(name).or_insert_with_key(|name| match part(&sh, name, profile) {
                    Ok(path) => path.display().to_string(),
                    Err(err) => format!("cannot set up {name}: {err:#}"),
                });
            // It fails only if the test is gone.
            let _ = test.write_all(answer.as_bytes());
        }
    });
    Ok(())
}

/// Sets a part up, unless the cache has it, and returns its file or folder.
pub fn part(sh: &Shell, name: &str, profile: Profile) -> Result<PathBuf> {
    let installed = |packages: &[&str]| {
        debian::install(sh, packages)?;
        anyhow::Ok(Path::new("/usr/bin").join(name))
    };
    // Installing these would start daemons.
    let unpacked = |package, suite| {
        anyhow::Ok(debian::unpacked(sh, package, (suite, "amd64"), &[package])?.join("usr/bin"))
    };
    Ok(match name.split_once('/').unwrap_or((name, "")) {
        ("kernel", guest) => kernels::unpacked(sh, guest)?,
        ("binaries", arch) => binaries(sh, Target::of_debian(arch)?, profile)?,
        ("busybox", arch) => {
            let name = format!("busybox-{arch}");
            debian::unpacked(sh, &name, ("bookworm", arch), &["busybox-static"])?
                .join("bin/busybox")
        }
        ("tarball", arch) => {
            let target = Target::of_debian(arch)?;
            let profile = profile_for(target, profile);
            binaries(sh, target, profile)?;
            dist::pack(sh, target, profile)?.tarball
        }
        ("collector", _) => collector::built(sh)?,
        ("kubelet", _) => conda(sh, &[KUBELET])?.join(name),
        ("grafana-schema", _) => grafana_schema(sh)?,
        ("package", _) => dist::pack(sh, &target::X86_64, profile)?.package,
        ("released", _) => released(sh)?,
        ("qemu", _) => qemu(sh)?,
        ("libvirt", _) => libvirt::unpacked(sh)?,
        ("rotel", _) => rotel(sh)?,
        ("containerd", _) => unpacked(name, "bookworm")?,
        ("victoria-metrics", _) => unpacked(name, "trixie")?.join(name),
        ("prometheus" | "promtool", _) => unpacked("prometheus", "bookworm")?.join(name),
        ("helm" | "etcd" | "kube-apiserver", _) => conda(sh, &KUBERNETES)?.join(name),
        ("tmux" | "strace" | "curl" | "fio", _) => installed(&[name])?,
        ("redis-check-rdb" | "redis-benchmark", _) => installed(&["redis-tools"])?,
        ("chromedriver", _) => installed(&["chromium", "chromium-driver", "fonts-dejavu-core"])?,
        ("atop", _) => {
            debian::install(sh, &["libncursesw6"])?;
            unpacked(name, "bookworm")?.join(name)
        }
        ("mkfs.ext4", _) => installed(&["e2fsprogs"]).map(|_| Path::new("/sbin").join(name))?,
        ("pigz" | "stress-ng" | "bindfs", _) => installed(&[name])?,
        ("xz", _) => installed(&["xz-utils"])?,
        ("make", _) => installed(&["make", "gcc", "libc6-dev"])?,
        ("node", _) => installed(&["nodejs"])?,
        ("java", _) => installed(&["openjdk-17-jdk-headless"])?,
        ("dmsetup" | "iptables", _) => installed(&[name]).map(|_| Path::new("/sbin").join(name))?,
        ("nginx", _) => {
            debian::install(sh, &["libpcre2-8-0", "libssl3"])?;
            unpacked(name, "bookworm")?.with_file_name("sbin").join(name)
        }
        ("postgresql", _) => {
            debian::install(sh, &["libicu72", "libpq5", "libreadline8", "libxml2", "tzdata"])?;
            let packages = ["postgresql-15", "postgresql-client-15"];
            debian::unpacked(sh, name, ("bookworm", "amd64"), &packages)?
        }
        ("ip", _) => installed(&["iproute2"])?,
        ("tc", _) => installed(&["iproute2"]).map(|_| Path::new("/sbin").join(name))?,
        ("dnsmasq", _) => installed(&["dnsmasq-base"]).map(|_| Path::new("/sbin").join(name))?,
        ("podman", _) => installed(&["podman", "runc", "ca-certificates"])?,
        ("systemd-analyze", _) => installed(&["systemd"])?,
        _ => bail!("the lab has no such part"),
    })
}

/// The folder with the agent and the programs that put it to work.
pub fn binaries(sh: &Shell, target: &Target, profile: Profile) -> Result<PathBuf> {
    target.build(sh, profile_for(target, profile), &["cgmeter", "load", "scenario"])
}

/// A release build for POWER or s390x would take too long, for the few guests that use it.
fn profile_for(target: &Target, wanted: Profile) -> Profile {
    if target.is_host() || target.triple == target::AARCH64.triple {
        wanted
    } else {
        Profile::Tested
    }
}

/// The last release's binary, built from this repository's history.
fn released(sh: &Shell) -> Result<PathBuf> {
    let dir = cache::entry(&format!("released-{RELEASED}"), |dir| {
        let source = sh.create_temp_dir()?;
        let source = source.path();
        let archive = cmd!(sh, "git archive {RELEASED}").output()?.stdout;
        cmd!(sh, "tar -x -C {source}").stdin(archive).quiet().run()?;
        Ok(cmd!(sh, "cargo install --debug --locked --path {source}/userspace --root {dir}")
            .run()?)
    })?;
    Ok(dir.join("bin/cgmeter"))
}

/// QEMU 10, unpacked: Debian 12's own is too old for the guests' PMUs.
fn qemu(sh: &Shell) -> Result<PathBuf> {
    debian::install(sh, &QEMU_NEEDS.split(' ').collect::<Vec<_>>())?;
    let packages =
        ["x86", "arm", "ppc", "s390x", "common", "data"].map(|part| format!("qemu-system-{part}"));
    cache::entry("qemu", |dir| {
        let backports = Archive::open(sh, "bookworm-backports", "amd64")?;
        backports.unpack(sh, &packages.each_ref().map(String::as_str), dir)?;
        Archive::open(sh, "bookworm", "amd64")?.unpack(sh, &["seabios"], dir)
    })
}

fn rotel(sh: &Shell) -> Result<PathBuf> {
    let dir = cache::entry(&format!("rotel-{ROTEL}"), |dir| {
        if cmd!(sh, "python3 -m pip --version").read().is_err() {
            debian::install(sh, &["python3-pip"])?;
        }
        Ok(cmd!(sh, "python3 -m pip install -q --no-deps --target {dir} rotel=={ROTEL}").run()?)
    })?;
    Ok(dir.join("rotel/rotel-agent"))
}

/// A folder with Grafana's published types as the JSON Schema `dashboard.json`, and `ajv` to apply it.
fn grafana_schema(sh: &Shell) -> Result<PathBuf> {
    cache::entry("grafana-schema", |dir| {
        let _inside = sh.push_dir(dir);
        cmd!(sh, "npm install --silent --ignore-scripts --prefix . {GRAFANA_SCHEMA...}")
            .run()
            .context("checking the dashboard needs Node.js and npm")?;
        let types = "node_modules/@grafana/schema/dist/types/raw/dashboard/x/types.gen.d.ts";
        let generate = "node_modules/.bin/ts-json-schema-generator";
        Ok(cmd!(sh, "{dir}/{generate} -p {types} -t Dashboard --no-type-check -o dashboard.json")
            .run()?)
    })
}

fn conda(sh: &Shell, packages: &[&str]) -> Result<PathBuf> {
    let dir = cache::entry(&packages.join("-").replace('=', "-"), |dir| {
        cmd!(sh, "micromamba create -yq -p {dir}/prefix -c conda-forge --no-deps {packages...}")
            .run()
            .context("the chart's tests need micromamba, to install Helm and an API server")
    })?;
    Ok(dir.join("prefix/bin"))
}
