//! The Debian package, installed in a root of its own.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use cgmeter_tests::agent::Agent;
use cgmeter_tests::host::Steal;
use cgmeter_tests::scenarios::containers::burn;
use cgmeter_tests::{close_or_above, wait_for};

use super::wait_for_series;
use crate::host::node::{Node, shell, stdout};
use crate::host::readers::{check_answer, check_only_the_token_shows_it, plant};
use crate::lab;
use crate::lab::guest::Guest;

const ROOT: &str = "/run/root";

fn dpkg() -> Command {
    let mut dpkg = Command::new("dpkg");
    dpkg.args(["--force-script-chrootless", "--root", ROOT]);
    dpkg
}

fn install() -> Result<()> {
    fs::create_dir_all(format!("{ROOT}/var/lib/dpkg"))?;
    stdout(dpkg().arg("--install").arg(lab::part("package")?))?;
    Ok(())
}

pub fn the_package_installs_measures_and_leaves_nothing_behind() -> Result<()> {
    Node::isolate(|node| {
        install()?;
        let page = shell(&format!("gzip -dc {ROOT}/usr/share/man/man1/cgmeter-run.1.gz"))?;
        ensure!(page.contains(r"\-\-otlp\-endpoint"), "{page}");
        let complete = format!(
            ". {ROOT}/usr/share/bash-completion/completions/cgmeter; \
             COMP_WORDS=(cgmeter run --group) COMP_CWORD=2; _cgmeter cgmeter --group run; \
             echo $COMPREPLY"
        );
        ensure!(stdout(Command::new("bash").args(["-c", &complete]))? == "--group-by");

        // An upgrade from a package without a token makes one, though the settings were edited. A
        // later upgrade keeps it.
        let token_path = format!("{ROOT}/etc/cgmeter/token");
        shell(&format!("rm {token_path}; echo '# edited' >>{ROOT}/etc/cgmeter/cgmeter.toml"))?;
        install()?;
        let token = fs::read_to_string(&token_path)?;
        install()?;
        ensure!(token.len() == 64 && fs::read_to_string(&token_path)? == token);
        ensure!(shell(&format!("stat -c %a:%u {token_path}"))? == "600:0");

        // The unit's own command runs in a root that has nothing but the package's files.
        shell(&format!(
            "cd {ROOT}; mkdir proc sys; mount --rbind /proc proc; mount --rbind /sys sys"
        ))?;
        let unit = fs::read_to_string(format!("{ROOT}/lib/systemd/system/cgmeter.service"))?;
        let start = unit.lines().filter_map(|line| line.strip_prefix("ExecStart="));
        let mut command = Command::new("chroot");
        command.arg(ROOT).args(start.flat_map(|line| line.split(' ')));
        // This is what systemd makes of `LoadCredential`.
        shell(&format!("install -D {token_path} {ROOT}/credentials/cgmeter-token"))?;
        command.env("CREDENTIALS_DIRECTORY", "/credentials");
        let secretive = node.top.child("secretive")?;
        let planted = plant(&secretive)?;
        let agent = Agent::start(command.env("CGMETER_INTERVAL", "100ms"))?;
        let service = node.top.child("work.service")?;
        let steal = Steal::start()?;
        burn(&service, 500_000)?;
        let series = ["cgmeter_cpu_time_seconds_total", "cgmeter_workload_name=\"work\""];
        let expected_s = service.cpu_s()?;
        let cpu_s = wait_for("all of the work", || {
            let shown_s = wait_for_series(&series)?;
            Ok((shown_s > 0.98 * expected_s).then_some(shown_s))
        })?;
        close_or_above("cpu_s", cpu_s, expected_s, 2.0, steal.seconds()?)?;

        check_only_the_token_shows_it("127.0.0.1:9464", &token)?;
        let why = |user: &str| {
            let why = format!("/usr/bin/cgmeter why {} --from :9464 --format json", secretive.path);
            shell(&format!("chroot --userspec {user} {ROOT} {why}"))
        };
        check_answer(&why("0:0")?, Some(&planted))?;
        check_answer(&why("65534:65534")?, None)?;
        agent.stop()?;
        fs::remove_dir_all(format!("{ROOT}/credentials"))?;

        stdout(dpkg().args(["--purge", "cgmeter"]))?;
        let left = shell(&format!("find {ROOT} -xdev -name '*cgmeter*'"))?;
        ensure!(left.is_empty(), "{left}");
        Ok(())
    })
}

pub fn the_sample_settings_are_valid_even_uncommented() -> Result<()> {
    Node::isolate(|_| {
        install()?;
        shell(&format!(
            "sed 's/^#\\([a-z]\\)/\\1/' {ROOT}/etc/cgmeter/cgmeter.toml >/run/all.toml; \
             {ROOT}/usr/bin/cgmeter run --config /run/all.toml -e cs --exporter none --duration 10ms"
        ))?;
        Ok(())
    })
}

pub fn the_unit_passes_systemd_and_runs_under_it() -> Result<()> {
    Node::isolate(|_| {
        install()?;
        let units = Path::new(ROOT).join("lib/systemd/system");
        for target in ["sysinit", "basic", "shutdown"] {
            fs::write(units.join(format!("{target}.target")), "[Unit]\nDefaultDependencies=no\n")?;
        }
        let analyze = format!("{} --root {ROOT}", lab::part("systemd-analyze")?.display());
        let complaints = shell(&format!("{analyze} verify --man=no cgmeter.service 2>&1"))?;
        ensure!(complaints.is_empty(), "{complaints}");
        let exposure = format!("{analyze} security --offline=yes --threshold=25 cgmeter.service");
        println!("{}", shell(&exposure)?.lines().last().unwrap_or_default());

        // This machine's systemd becomes the guest's.
        shell(&format!(
            "programs='/lib/systemd/systemd /bin/systemctl'; \
             cp -L --parents $programs $(ldd $programs | grep -o '/[^ ]* (' | tr -d '(' | sort -u) {ROOT}"
        ))?;
        let init = Path::new(ROOT).join("init");
        fs::write(&init, include_str!("systemd.sh"))?;
        fs::set_permissions(init, fs::Permissions::from_mode(0o755))?;
        Guest::new("amd64-6.1", 1).boot(&[], Some(ROOT.as_ref()))?;
        Ok(())
    })
}
