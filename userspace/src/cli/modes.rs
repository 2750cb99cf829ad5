//! Which flags mean something in which mode, so that none is ignored silently.
//!
//! `stat`, `top` and `why` either measure or read stored intervals. A flag that has no meaning in
//! the chosen mode is refused if it was typed. One from the file or a variable is left unset, since
//! it may be meant for the agent. A new flag is refused for stored intervals until it is listed here.

use anyhow::{Result, bail};
use clap::Args;

use super::layers::options;
use super::{Command, FromArgs};
use crate::view::Format;

/// Any of these makes a command read stored intervals.
const CHOOSING_THE_PAST: [&str; 4] = ["from", "since", "until", "at"];

/// The commands that read stored intervals only if they are asked to.
const ALSO_MEASURING: [&str; 3] = ["stat", "top", "why"];

/// What those commands apply to stored intervals, besides the flags that choose them.
const APPLIED_TO_THE_PAST: [&str; 9] = [
    "duration",
    "interval",
    "format",
    "output",
    "include",
    "exclude",
    "culprits",
    "details",
    "log-level",
];

pub struct Mode<'a> {
    command: &'a str,
    /// The long flags on the command line.
    typed: Vec<&'a str>,
    reads_the_past: bool,
}

impl<'a> Mode<'a> {
    /// `is_set` says whether the file or a variable sets a flag that the command has.
    pub fn new(command: &'a str, typed: Vec<&'a str>, is_set: impl Fn(&str) -> bool) -> Self {
        let chooses_the_past = |long: &&str| typed.contains(long) || is_set(long);
        let reads_the_past = command == "save" || CHOOSING_THE_PAST.iter().any(chooses_the_past);
        Self { command, typed, reads_the_past }
    }

    /// Fails if a flag that was typed would have no effect.
    pub fn check_typed(&self) -> Result<()> {
        for long in &self.typed {
            if let Some(reason) = self.why_unused(long).or_else(|| self.why_overridden(long)) {
                bail!("--{long} {reason}");
            }
        }
        Ok(())
    }

    /// Fails if `--culprits` was typed for a format that names none. Any layer can set the format.
    pub fn check_format(&self, command: &Command) -> Result<()> {
        let has_no_culprits = matches!(command, Command::Stat(args) if args.format != Format::Json);
        if has_no_culprits && self.typed.contains(&"culprits") {
            bail!("--culprits needs --format json, since the table and CSV name no culprits");
        }
        Ok(())
    }

    /// Whether to take this flag from the file or a variable.
    pub fn takes_setting(&self, long: &str) -> bool {
        self.why_unused(long).is_none() && !self.passes_over_filter(long)
    }

    /// An agent that includes `/a.service/worker` stores it as `/a.service`. Its own pattern would
    /// then hide all that it has stored, and its `exclude` would hide rows of other hosts' files. So a
    /// reader takes both only as flags.
    pub fn passes_over_filter(&self, long: &str) -> bool {
        self.reads_the_past && ["include", "exclude"].contains(&long)
    }

    fn why_unused(&self, long: &str) -> Option<&'static str> {
        if !ALSO_MEASURING.contains(&self.command) {
            return None;
        }
        let is_of_the_source = CHOOSING_THE_PAST.contains(&long) || is_of_from(long);
        let is_top = self.command == "top";
        if is_top && long == "culprits" {
            Some("has no effect on `top`, which shows every culprit")
        } else if !self.reads_the_past {
            is_of_the_source.then_some("needs --from")
        } else if is_top && long == "interval" {
            Some("cannot be applied to stored intervals, which `top` shows as the agent made them")
        } else if !is_of_the_source && !APPLIED_TO_THE_PAST.contains(&long) {
            Some("is for measuring, and cannot be applied to stored intervals; leave it out")
        } else {
            None
        }
    }

    /// Whether other flags leave this one nothing to do.
    fn why_overridden(&self, long: &str) -> Option<&'static str> {
        let has = |long| self.typed.contains(&long);
        match (self.command, long) {
            ("stat" | "report" | "save", "duration") if has("since") && has("until") => {
                Some("has no effect beside both --since and --until, which give the length")
            }
            ("top", "since") if has("at") => Some("has no effect beside --at; give one of them"),
            _ => None,
        }
    }
}

/// Whether it is `--from`, or says how to read what that names.
fn is_of_from(long: &str) -> bool {
    options(&FromArgs::augment_args(clap::Command::new("from"))).any(|(own, _)| own == long)
}

#[cfg(test)]
mod tests {
    use std::ffi::OsString;

    use clap::CommandFactory;

    use super::*;
    use crate::cli::{Cli, parse};

    fn parsed(args: &str, env: &[(&str, &str)]) -> Result<Cli> {
        let args = Vec::from_iter(format!("cgmeter {args}").split(' ').map(OsString::from));
        parse(&args, &|name| Some(env.iter().find(|pair| pair.0 == name)?.1.to_owned()))
    }

    /// If this fails for a new flag, apply it to stored intervals and add it here, or have it refused.
    #[test]
    fn each_flag_of_a_reader_is_applied_or_refused_by_name() {
        let applied = [
            ("stat", "at culprits duration exclude format include interval output since until"),
            ("top", "at exclude include since"),
            ("why", "at culprits details duration exclude format include since until"),
            ("diff", "against at duration format"),
            ("report", "at duration output since until"),
            ("save", "at duration exclude include output since until"),
        ];
        let mut found = Vec::new();
        for command in Cli::command().get_subcommands() {
            if !options(command).any(|(long, _)| long == "from") {
                continue;
            }
            let mut accepted = Vec::new();
            for (long, _) in options(command).filter(|(long, _)| !is_of_from(long)) {
                match Mode::new(command.get_name(), vec!["from", long], |_| false).check_typed() {
                    Ok(()) => accepted.push(long),
                    Err(err) => assert!(err.to_string().starts_with(&format!("--{long} "))),
                }
            }
            accepted.sort_unstable();
            found.push((command.get_name().to_owned(), accepted.join(" ")));
        }
        assert_eq!(found, applied.map(|(name, flags)| (name.to_owned(), flags.to_owned())));
    }

    #[test]
    fn a_typed_flag_that_would_do_nothing_is_refused() {
        for (args, flag) in [
            ("stat --from ./night -e cs", "--event"),
            ("stat --since 1h --group-by pod", "--group-by"),
            ("why web --at 1h --source tasks", "--source"),
            ("top --from ./night --interval 1s", "--interval"),
            ("top --at 1h --since 5m", "--since"),
            ("stat --from ./night --culprits 3", "--culprits"),
            ("top --culprits 3", "--culprits"),
            ("save -o x --since 2h --until 1h --duration 5m", "--duration"),
        ] {
            let message = parsed(args, &[]).err().map(|err| err.to_string()).unwrap_or_default();
            assert!(message.starts_with(flag), "{args}: {message}");
        }
        assert!(parsed("why -e cs", &[("CGMETER_FROM", "./night")]).is_err());
        assert!(parsed("stat -e cs", &[("CGMETER_FROM", "./night")]).is_ok());
        assert!(parsed("why --since 2h --until 1h --duration 5m", &[]).is_ok());
    }

    #[test]
    fn a_time_in_a_variable_does_not_skip_the_command() {
        for (args, reads_the_past) in [("stat -- true", false), ("stat", true)] {
            let cli = parsed(args, &[("CGMETER_AT", "1h")]).unwrap();
            assert!(
                matches!(cli.command, Command::Stat(args) if args.period.is_given() == reads_the_past)
            );
        }
    }

    #[test]
    fn the_agents_settings_do_not_fail_a_reader() {
        let env = [
            ("CGMETER_HOST_ROOT", "/only/in/the/agents/pod"),
            ("CGMETER_PRESET", "vm-profile"),
            ("CGMETER_INCLUDE", "*/worker"),
            ("CGMETER_EXCLUDE", "/user.slice"),
        ];
        let Cli { command, warnings, .. } =
            parsed("stat --from ./night --format csv", &env).unwrap();
        let Command::Stat(args) = command else { unreachable!() };
        assert!(args.profile().unwrap().is_none() && args.measure.include.is_empty());
        assert!(args.measure.exclude.is_empty());
        let is_warned_of = |name| warnings.iter().any(|warning| warning.contains(name));
        assert!(is_warned_of("CGMETER_INCLUDE") && is_warned_of("CGMETER_EXCLUDE"), "{warnings:?}");
        assert_eq!(warnings.len(), 2);
        let Command::Save(args) = parsed("save -o x", &env).unwrap().command else {
            unreachable!()
        };
        assert!(args.include.is_empty() && args.exclude.is_empty());
    }
}
