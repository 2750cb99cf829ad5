//! Packs the tarball and the Debian package. Both take their timestamps from the last commit, so
//! the same binary gives the same bytes.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::target::{Profile, Target};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Each shell, the folder under `/usr/share` where Debian keeps its completions, and the file.
const COMPLETIONS: [(&str, &str, &str); 3] = [
    ("bash", "bash-completion/completions", "cgmeter"),
    ("fish", "fish/vendor_completions.d", "cgmeter.fish"),
    ("zsh", "zsh/vendor-completions", "_cgmeter"),
];

const DOCUMENTS: [&str; 5] = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs", "deploy"];

const DESCRIPTION: &str = "per-cgroup PMU counters and scheduler delay
 cgmeter tells, for each container, VM and service on a host, how well it used
 the CPU, how long it waited for one, and who made it wait. It measures with
 eBPF, and exports over OTLP or to Prometheus.";

pub struct Packed {
    pub tarball: PathBuf,
    pub package: PathBuf,
}

/// Packs the binary that has been built for `target`. The host's binary must be built too, as it
/// writes the manual.
pub fn pack(sh: &Shell, target: &Target, profile: Profile) -> Result<Packed> {
    let out = match profile {
        Profile::Release => sh.current_dir().canonicalize()?.join("target/dist"),
        // Test packages get a folder of their own, so that nobody mistakes them for a release.
        Profile::Tested => target.folder(sh, profile)?.join("packed"),
    };
    sh.create_dir(&out)?;
    let epoch = source_date_epoch(sh);
    let _dated = sh.push_env("SOURCE_DATE_EPOCH", &epoch);

    let stage = sh.create_temp_dir()?;
    let stage = stage.path();
    let name = format!("cgmeter-{VERSION}-{}", target.triple);
    let files = stage.join(&name);
    gather_files(sh, target, profile, &files)?;
    let tarball = out.join(format!("{name}.tar.gz"));
    let reproducible =
        ["--sort=name", "--owner=0", "--group=0", "--numeric-owner", "--mode=u+rw,go=rX"];
    cmd!(sh, "tar {reproducible...} --mtime=@{epoch} -C {stage} -czf {tarball} {name}")
        .quiet()
        .run()?;

    let root = stage.join("root");
    let package = out.join(format!("cgmeter_{VERSION}_{}.deb", target.debian));
    lay_out_package(sh, target, &files, &root)?;
    cmd!(sh, "dpkg-deb --root-owner-group --build {root} {package}").quiet().read()?;
    Ok(Packed { tarball, package })
}

/// The time to give every file, in Unix seconds.
fn source_date_epoch(sh: &Shell) -> String {
    if let Ok(epoch) = sh.var("SOURCE_DATE_EPOCH") {
        return epoch;
    }
    // Git fails in a source archive, which has no commits.
    cmd!(sh, "git log -1 --format=%ct").ignore_stderr().read().unwrap_or("0".to_owned())
}

/// Puts the files of the tarball in the folder `into`.
fn gather_files(sh: &Shell, target: &Target, profile: Profile, into: &Path) -> Result<()> {
    let shipped = target.folder(sh, profile)?.join("cgmeter");
    let runnable = Target::host().folder(sh, profile)?.join("cgmeter");
    sh.create_dir(into)?;
    cmd!(sh, "cp -RL {shipped} LICENSE-APACHE LICENSE-MIT {DOCUMENTS...} {into}").quiet().run()?;
    cmd!(sh, "{runnable} manual {into}/man").quiet().run()?;
    for (shell, _, file) in COMPLETIONS {
        let script = cmd!(sh, "{runnable} completions {shell}").output()?.stdout;
        sh.write_file(into.join("completions").join(file), script)?;
    }
    Ok(())
}

/// Copies the tarball's `files` to their places under the package's `root`, and adds the package's
/// own files.
fn lay_out_package(sh: &Shell, target: &Target, files: &Path, root: &Path) -> Result<()> {
    let _inside = sh.push_dir(files);
    let place = |from: &str, dir: &str| {
        sh.create_dir(root.join(dir))?;
        cmd!(sh, "cp -R {from} {root}/{dir}").quiet().run()
    };
    place("cgmeter", "usr/bin")?;
    place("deploy/cgmeter.service", "lib/systemd/system")?;
    place("deploy/cgmeter.toml", "etc/cgmeter")?;
    for (_, dir, file) in COMPLETIONS {
        place(&format!("completions/{file}"), &format!("usr/share/{dir}"))?;
    }
    cmd!(sh, "gzip -9nr man").quiet().run()?;
    place("man/.", "usr/share/man/man1")?;
    place("deploy/debian/.", "DEBIAN")?;
    sh.remove_path("deploy/debian")?;
    for document in DOCUMENTS {
        place(document, "usr/share/doc/cgmeter")?;
    }
    write_package_metadata(sh, target, root)?;
    Ok(cmd!(sh, "chmod -R u+rw,go=rX {root}").quiet().run()?)
}

/// Writes the copyright file, the changelog and the control files. It must come after the other
/// files, as it records their size. The current folder must hold `LICENSE-MIT`.
fn write_package_metadata(sh: &Shell, target: &Target, root: &Path) -> Result<()> {
    let apache = "the Apache License 2.0 (/usr/share/common-licenses/Apache-2.0)";
    let copyright =
        format!("Use it under {apache} or this one.\n\n{}", sh.read_file("LICENSE-MIT")?);
    sh.write_file(root.join("usr/share/doc/cgmeter/copyright"), copyright)?;

    let email = sh.var("DEBEMAIL").unwrap_or("root@localhost".to_owned());
    let maintainer = format!("cgmeter packager <{email}>");
    let epoch = sh.var("SOURCE_DATE_EPOCH")?;
    let date = cmd!(sh, "date -uRd @{epoch}").read()?;
    let entry = format!(
        "cgmeter ({VERSION}) unstable; urgency=medium\n\n  * Version {VERSION}.\n\n \
         -- {maintainer}  {date}\n"
    );
    let changelog = cmd!(sh, "gzip -9n").stdin(entry).output()?.stdout;
    sh.write_file(root.join("usr/share/doc/cgmeter/changelog.gz"), changelog)?;

    let usage = cmd!(sh, "du -sk --apparent-size {root}").read()?;
    let installed_kib = usage.split('\t').next().unwrap_or_default();
    let arch = target.debian;
    let control = format!(
        "Package: cgmeter\nVersion: {VERSION}\nArchitecture: {arch}\n\
         Maintainer: {maintainer}\nInstalled-Size: {installed_kib}\n\
         Recommends: ca-certificates\nSection: admin\nPriority: optional\n\
         Description: {DESCRIPTION}\n"
    );
    sh.write_file(root.join("DEBIAN/control"), control)?;
    sh.write_file(root.join("DEBIAN/conffiles"), "/etc/cgmeter/cgmeter.toml\n")?;
    Ok(())
}
