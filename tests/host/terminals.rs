//! The commands on terminals that go away, have no size or no cursor, or take only ASCII.

use std::process::Command;

use anyhow::{Result, ensure};
use cgmeter_tests::agent::{cgmeter, output};
use cgmeter_tests::pty::{Pty, Session};
use cgmeter_tests::{binary, wait_for};
use rustix::process::{Signal, kill_process};

const RECORDING: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../userspace/released/version-1.cgmeter");

/// The last heading of `top`'s table, and the last word on its screen.
const HEADING: &str = "BEHIND";
const LAST_WORD: &str = "Quit";

const CTRL_Z: &str = "\x1a";
const ENTER_ALTERNATE_SCREEN: &str = "\x1b[?1049h";
const LEAVE_ALTERNATE_SCREEN: &str = "\x1b[?1049l";
const SHOW_CURSOR: &str = "\x1b[?25h";

fn of_the_recording(args: &str) -> Command {
    let mut command = cgmeter(args);
    command.args(["--from", RECORDING]);
    command
}

fn top(variables: &[(&str, &str)]) -> Result<Pty> {
    let mut command = of_the_recording("top");
    command.envs(variables.iter().copied());
    Pty::run(command, Session::OfTheTerminal)
}

fn quit(mut top: Pty) -> Result<()> {
    top.press("q")?;
    let status = wait_for("it to quit", || Ok(top.process.0.try_wait()?))?;
    ensure!(status.success() && !top.is_raw()?, "{status}");
    Ok(())
}

pub fn top_exits_when_its_terminal_goes() -> Result<()> {
    for session in [Session::OfTheTerminal, Session::Detached] {
        let mut top = Pty::run(of_the_recording("top"), session)?;
        top.resize(100, 30)?;
        top.read_until(LAST_WORD)?;
        // While it is paused, no failed write tells it that the terminal has gone.
        top.press("Z")?;
        top.read_until("PAUSED")?;
        let status = top.hang_up()?;
        ensure!(status.success(), "{session:?}: {status}");
    }
    Ok(())
}

/// None of them gets SIGHUP, or would end by itself.
pub fn measuring_ends_with_an_error_when_the_terminal_goes() -> Result<()> {
    let mut terminals = Vec::new();
    for args in ["run --interval 50ms", "stat", "why --duration 1h"] {
        terminals.push((args, Pty::run(cgmeter(&format!("{args} -e cs")), Session::Detached)?));
    }
    for (args, mut terminal) in terminals {
        terminal.read_until("counting on")?;
        let status = terminal.hang_up()?;
        ensure!(status.code() == Some(1), "{args}: {status}");
    }
    Ok(())
}

pub fn top_has_a_table_on_a_terminal_with_no_size() -> Result<()> {
    let mut top = top(&[("TERM", "xterm")])?;
    top.read_until(HEADING)?;
    top.resize(120, 50)?;
    // This moves the cursor to the last line.
    top.read_until("\x1b[50;1H")?;
    quit(top)
}

pub fn top_prints_plain_lines_on_a_dumb_terminal() -> Result<()> {
    let mut top = top(&[("TERM", "dumb"), ("COLUMNS", "100")])?;
    top.resize(0, 20)?;
    let text = top.read_until(HEADING)? + &top.read_until(LAST_WORD)?;
    println!("{text}");
    ensure!(!text.contains('\x1b'), "it has escape sequences");
    let mut table = text.lines().skip_while(|line| !line.starts_with("WORKLOAD"));
    ensure!(table.nth(1).is_some_and(|row| row.ends_with(" <")), "no row is selected");
    let width = text.lines().map(|line| line.chars().count()).max();
    ensure!((Some(81)..=Some(100)).contains(&width), "it is {width:?} wide");
    quit(top)
}

pub fn text_for_people_is_ascii_in_a_latin_1_locale() -> Result<()> {
    let latin_1 = [("LANG", "fr_FR.ISO-8859-1")];
    let mut top = top(&latin_1)?;
    top.resize(80, 24)?;
    let mut text = top.read_until(HEADING)?;
    for (key, word) in [("\r", "Whom"), ("h", "Scroll")] {
        top.press(key)?;
        text += &top.read_until(word)?;
    }
    ensure!(text.is_ascii() && text.contains("-----"), "{}", text.escape_debug());

    let print = |args: &str, variables: &[_]| {
        let finished = output(of_the_recording(args).envs(variables.iter().copied()))?;
        anyhow::Ok(finished.succeeded()?.stdout)
    };
    ensure!(print("why starved", &[])?.contains("░░░"));
    let why = print("why starved", &latin_1)?;
    ensure!(why.is_ascii() && why.contains("....."), "{why}");
    Ok(())
}

pub fn top_suspends_and_resumes() -> Result<()> {
    // Unlike bash, this shell sets no modes of its own when a job stops.
    let mut shell = Command::new("dash");
    let script = r#""$0" top --from "$1"; while echo "status $?."; read line; do $line; done"#;
    shell.env_clear().args(["-mc", script]).arg(binary("cgmeter")).arg(RECORDING);
    let mut terminal = Pty::run(shell, Session::OfTheTerminal)?;
    terminal.resize(80, 24)?;
    terminal.read_until(HEADING)?;
    for is_from_outside in [false, true] {
        if is_from_outside {
            kill_process(terminal.foreground()?, Signal::TSTP)?;
        } else {
            terminal.press(CTRL_Z)?;
        }
        let text = terminal.read_until(&format!("status {}.", 128 + libc::SIGTSTP))?;
        ensure!(text.contains(LEAVE_ALTERNATE_SCREEN) && text.contains(SHOW_CURSOR));
        ensure!(!terminal.is_raw()?, "the shell got a raw terminal");
        if is_from_outside {
            terminal.press("bg\n")?;
            let text = terminal.read_until("status 0.")?;
            ensure!(!text.contains(ENTER_ALTERNATE_SCREEN), "it drew in the background");
        }
        terminal.press("fg\n")?;
        terminal.read_until(ENTER_ALTERNATE_SCREEN)?;
        terminal.read_until(HEADING)?;
        ensure!(terminal.is_raw()?);
    }
    terminal.press("q")?;
    terminal.read_until("status 0.")?;

    // With no shell to resume it, it must not stop.
    let mut top = top(&[])?;
    top.read_until(HEADING)?;
    top.press(CTRL_Z)?;
    top.read_until(ENTER_ALTERNATE_SCREEN)?;
    quit(top)
}
