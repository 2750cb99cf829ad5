//! `top` in a real terminal, driven through tmux.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::{binary, wait_for};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::host::listen::listen;
use crate::host::recording::contention;

/// A tmux server of our own, with one window of 80 by 24.
pub struct Terminal {
    /// Holds the server's socket, and a file with the program's pid.
    dir: TempDir,
}

impl Terminal {
    pub fn run(environment: &str, args: &str) -> Result<Self> {
        Self::of(&binary("cgmeter"), environment, args)
    }

    /// Runs `PROGRAM ARGS`, and afterwards shows its status and whether the modes are as before.
    pub fn of(program: &Path, environment: &str, args: &str) -> Result<Self> {
        let terminal = Self { dir: tempfile::tempdir()? };
        let script = format!(
            "before=$(stty -g); sh -c 'echo $$ >{}/pid; exec env {environment} {} {args}'; \
             echo \"status $?\"; [ \"$before\" = \"$(stty -g)\" ] && echo 'same modes'; exec cat",
            terminal.dir.path().display(),
            program.display()
        );
        terminal.tmux(&["new-session", "-d", "-x80", "-y24", "sh", "-c", &script])?;
        Ok(terminal)
    }

    fn tmux(&self, args: &[&str]) -> Result<String> {
        let mut tmux = Command::new(crate::lab::part("tmux")?);
        tmux.args(["-u", "-f/dev/null", "-S"]).arg(self.dir.path().join("socket")).args(args);
        let output =
            tmux.env("LC_ALL", "C.UTF-8").env_remove("NO_COLOR").env_remove("TMUX").output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }

    pub fn press(&self, keys: &str) -> Result<()> {
        let mut args = vec!["send-keys"];
        args.extend(keys.split(' '));
        self.tmux(&args)?;
        Ok(())
    }

    /// Waits until `shows` holds for the screen, and returns the screen. A failure prints it.
    pub fn wait(&self, what: &str, shows: impl Fn(&str) -> bool) -> Result<String> {
        let capture = || self.tmux(&["capture-pane", "-p"]);
        let found = wait_for(what, || {
            let screen = capture()?;
            Ok(shows(&screen).then_some(screen))
        });
        if found.is_err() {
            println!("{:?}", capture());
        }
        found
    }

    fn has_colour(&self) -> Result<bool> {
        let screen = self.tmux(&["capture-pane", "-pe"])?;
        // The escape codes 30 to 38 set the colour of text.
        Ok((0..=8).any(|colour| screen.contains(&format!("[3{colour}"))))
    }

    fn expect_restored(&self) -> Result<()> {
        let screen = self.wait("the shell", |screen| screen.contains("same modes"))?;
        ensure!(screen.contains("status 0") && !screen.contains("WORKLOAD"), "{screen}");
        let modes = self.tmux(&["display", "-p", "#{alternate_on} #{cursor_flag}"])?;
        ensure!(modes == "0 1\n", "the alternate screen or a hidden cursor remains");
        Ok(())
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // It fails only if the server has gone already.
        let _ = self.tmux(&["kill-server"]);
    }
}

pub fn names_the_culprit(screen: &str) -> bool {
    screen.lines().any(|line| line.starts_with("sufferer") && line.contains("offender"))
}

pub fn top_shows_sorts_filters_opens_and_quits() -> Result<()> {
    let top = Cgroup::fresh()?;
    let _loads = contention(&top)?;
    let terminal = Terminal::run("", &format!("top --interval 300ms --include {}", top.path))?;
    let screen = terminal.wait("the culprit", names_the_culprit)?;
    println!("{screen}");
    ensure!(screen.contains(" IPC ") || screen.matches("cannot count").count() == 1);
    ensure!(terminal.has_colour()?);

    let first_is = |name: &'static str| {
        move |screen: &str| {
            let mut rows = screen.lines().skip_while(|line| !line.starts_with("WORKLOAD"));
            rows.nth(1).is_some_and(|row| row.starts_with(name))
        }
    };
    terminal.wait("the busiest first", first_is("offender"))?;
    terminal.press("I")?;
    terminal.wait("the reverse", first_is("sufferer"))?;
    terminal.press("I F4 suff Enter")?;
    terminal.wait("the filter", |screen| {
        first_is("sufferer")(screen) && screen.contains("Filter: suff")
    })?;
    terminal.press("Enter")?;
    let details = terminal.wait("the details", |screen| {
        screen.contains("Who delays it") && screen.contains("offender █")
    })?;
    println!("{details}");
    terminal.press("Z")?;
    terminal.wait("the pause", |screen| screen.contains("PAUSED"))?;
    terminal.press("F1")?;
    terminal.wait("the help", |screen| screen.contains("Press any key"))?;
    terminal.press("x q")?;
    terminal.expect_restored()
}

pub fn top_shows_a_running_agent_without_colour_and_any_signal_restores_the_terminal() -> Result<()>
{
    let top = Cgroup::fresh()?;
    let _loads = contention(&top)?;
    let (agent, address) = listen("--interval 300ms")?;
    let mut agent = Some(agent);
    for signal in [Signal::INT, Signal::HUP, Signal::QUIT, Signal::TERM] {
        let terminal = Terminal::run("NO_COLOR=1", &format!("top --from {address}"))?;
        terminal.wait("the culprit", names_the_culprit)?;
        ensure!(!terminal.has_colour()?);
        let pid: i32 = std::fs::read_to_string(terminal.dir.path().join("pid"))?.trim().parse()?;
        let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd"))?.flatten();
        let mut targets = descriptors.flat_map(|entry| std::fs::read_link(entry.path()));
        ensure!(
            !targets.any(|target| target.to_string_lossy().contains("bpf")),
            "it loaded a probe"
        );
        if signal == Signal::TERM {
            drop(agent.take());
            terminal.wait("the loss", |screen| screen.contains("cannot reach"))?;
        }
        kill_process(Pid::from_raw(pid).context("the pid is 0")?, signal)?;
        terminal.expect_restored()?;
    }
    Ok(())
}
