//! Chooses tests from the table, runs them and times them.
//!
//! Each test gets a process of its own, so that all it prints is kept together and what it does
//! to its process cannot reach the next test.

use std::any::type_name;
use std::cmp::Reverse;
use std::process::{Command, ExitCode, Stdio};
use std::sync::{Arc, Mutex, RwLock};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use cgmeter_tests::scenarios::Scenario;
use clap::{Parser, ValueEnum};
use libtest_mimic::{Arguments, Failed, Trial};

use crate::lab::guest::Guest;
use crate::{lab, table};

/// How many of the slowest tests are listed at the end.
const SLOWEST: usize = 10;

/// Each agent follows every cgroup and switch on the host, so more would only slow each other.
const MOST_SIDE_BY_SIDE: usize = 8;

#[derive(Parser)]
struct Options {
    /// Run only the tests whose names contain one of these
    names: Vec<String>,
    /// The tiers to choose from
    #[arg(long = "tier", value_enum, value_delimiter = ',', default_value = "host")]
    tiers: Vec<Tier>,
    /// List the tests, and run none
    #[arg(long)]
    list: bool,
    /// Print what a test measured even if it passes
    #[arg(long)]
    show_output: bool,
    /// Run the test of exactly this name in this process
    #[arg(long, hide = true)]
    child: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Tier {
    /// Needs only this host, and a few seconds
    Host,
    /// Needs a guest, an outside program or longer
    Lab,
    /// Is too slow for CI
    Full,
    /// Boots the kernel that CGMETER_KERNEL names
    GivenKernel,
}

/// A row of the table.
pub struct Test {
    name: String,
    /// The scenarios that it runs, so that a misspelt one is found before any guest boots.
    scenarios: &'static [&'static str],
    needs_a_quiet_machine: bool,
    run: Box<dyn Fn() -> Result<()>>,
}

/// What the tests of one run share.
#[derive(Default)]
struct Run {
    show_output: bool,
    /// A test that needs a quiet machine takes this for writing, and any other for reading.
    machine: RwLock<()>,
    durations: Mutex<Vec<(Duration, String)>>,
}

impl Test {
    /// It is named for the function and its file.
    pub fn function<F: Fn() -> Result<()> + 'static>(function: F) -> Self {
        let path = Vec::from_iter(type_name::<F>().split("::"));
        let name = path[path.len() - 2..].join("::");
        Self { name, scenarios: &[], needs_a_quiet_machine: true, run: Box::new(function) }
    }

    /// A scenario on this machine's kernel.
    pub fn scenario(name: &'static str) -> Self {
        let run = move || Scenario::named(name)?.run();
        Self { name: format!("scenario::{name}"), ..Self::function(run) }
    }

    /// One boot of a guest, which runs `scenarios` in order.
    pub fn guest(name: &str, guest: Guest, scenarios: &'static [&'static str]) -> Self {
        let run = move || guest.run(scenarios);
        Self { name: format!("guest::{name}"), scenarios, ..Self::function(run) }
    }

    /// Has the lab set up a program before the test starts.
    pub fn needing(self, part: &'static str) -> Self {
        let Self { run, .. } = self;
        let run = move || lab::part(part).and_then(|_| run());
        Self { run: Box::new(run), ..self }
    }

    /// Lets it run beside others that are marked so.
    pub fn side_by_side(self) -> Self {
        Self { needs_a_quiet_machine: false, ..self }
    }
}

pub fn main() -> Result<ExitCode> {
    let options = Options::parse();
    match &options.child {
        Some(name) => run_in_this_process(name),
        None => run_chosen(&options),
    }
}

fn run_in_this_process(name: &str) -> Result<ExitCode> {
    let mut tests = Tier::value_variants().iter().flat_map(|tier| table::tests_of(*tier));
    let test = tests.find(|test| test.name == name).context("no such test")?;
    (test.run)()?;
    Ok(ExitCode::SUCCESS)
}

fn run_chosen(options: &Options) -> Result<ExitCode> {
    let mut chosen = choose(options)?;
    chosen.sort_by_key(|(_, test)| test.needs_a_quiet_machine);

    let run = Arc::new(Run { show_output: options.show_output, ..Run::default() });
    let trials = chosen.into_iter().map(|(tier, test)| run.trial(tier, &test));
    // Most of them spend their time waiting, so there is one more than there are CPUs.
    let threads = (thread::available_parallelism()?.get() + 1).min(MOST_SIDE_BY_SIDE);
    let arguments =
        Arguments { list: options.list, test_threads: Some(threads), ..Arguments::default() };
    let conclusion = libtest_mimic::run(&arguments, trials.collect());
    if !options.list {
        run.print_slowest();
    }
    Ok(conclusion.exit_code())
}

fn choose(options: &Options) -> Result<Vec<(Tier, Test)>> {
    let mut chosen = Vec::new();
    for &tier in &options.tiers {
        for test in table::tests_of(tier) {
            for scenario in test.scenarios {
                Scenario::named(scenario).with_context(|| test.name.clone())?;
            }
            let is_named = options.names.iter().any(|name| test.name.contains(name));
            if is_named || options.names.is_empty() {
                chosen.push((tier, test));
            }
        }
    }
    for name in &options.names {
        let is_found = chosen.iter().any(|(_, test)| test.name.contains(name));
        ensure!(is_found, "no end-to-end test in {:?} has `{name}` in its name", options.tiers);
    }
    Ok(chosen)
}

impl Run {
    fn trial(self: &Arc<Self>, tier: Tier, test: &Test) -> Trial {
        let run = self.clone();
        let name = test.name.clone();
        let needs_a_quiet_machine = test.needs_a_quiet_machine;
        let take_its_turn = move || {
            if needs_a_quiet_machine {
                let _alone = run.machine.write();
                run.in_a_child(tier, &name)
            } else {
                let _beside_others = run.machine.read();
                run.in_a_child(tier, &name)
            }
        };
        Trial::test(&test.name, take_its_turn).with_kind(format!("{tier:?}").to_lowercase())
    }

    fn in_a_child(&self, tier: Tier, name: &str) -> Result<(), Failed> {
        // A file, since a daemon that outlives a failed test would hold a pipe open.
        let log = tempfile::NamedTempFile::new()?;
        let mut command = Command::new(env::current_exe()?);
        command.args(["--child", name]).stdin(Stdio::null());
        command.stdout(log.as_file().try_clone()?).stderr(log.as_file().try_clone()?);
        if tier == Tier::Host {
            command.env_remove(lab::SOCKET);
        }

        let began = Instant::now();
        let status = command.status()?;
        let duration = began.elapsed();
        self.durations.lock()?.push((duration, name.to_owned()));

        let output = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
        if self.show_output {
            print!("---- {name}, {duration:.1?} ----\n{output}");
        }
        if status.success() { Ok(()) } else { Err(format!("{output}{status}").into()) }
    }

    fn print_slowest(&self) {
        let mut durations = self.durations.lock().expect("nothing panics while it holds this");
        durations.sort_by_key(|(duration, _)| Reverse(*duration));
        println!("The slowest tests:");
        for (duration, name) in durations.iter().take(SLOWEST) {
            println!("{:7.1} s  {name}", duration.as_secs_f64());
        }
    }
}
