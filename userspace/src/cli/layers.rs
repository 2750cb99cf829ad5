//! Lets the environment and a TOML file stand in for flags.
//!
//! A flag beats the environment, which beats the file. Each value goes through its
//! flag's own parser, so that a mistake is reported where it was made, and then
//! becomes that flag's default.

use std::collections::BTreeMap;
use std::error::Error as _;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cgmeter_export::Protocol;
use cgmeter_export::settings_file;
use clap::error::{ContextKind, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, CommandFactory, FromArgMatches};
use toml::{Spanned, Value};

use super::Cli;
use super::modes::Mode;
use super::variables::Environment;

/// A known key is suggested for an unknown one if at most this many edits lie between them.
const MAX_TYPO_DISTANCE: usize = 3;

/// The settings from the file or the environment, by long flag.
type Layer = BTreeMap<String, Setting>;

pub struct Setting {
    values: Vec<String>,
    /// Where it was set, for error messages: a variable's name, or a file, line and key.
    origin: String,
}

impl Setting {
    pub fn of(value: String, origin: String) -> Self {
        Self { values: vec![value], origin }
    }
}

/// Combines the flags, the environment and the file. It exits the process for `--help`, and for
/// a malformed command line.
pub fn parse(args: &[OsString], env: &dyn Fn(&str) -> Option<String>) -> Result<Cli> {
    let env = &|name: &str| Some(env(name)?.trim().to_owned()).filter(|value| !value.is_empty());
    let matches = matches(Cli::command(), args)?;
    let mut built = Cli::command();
    built.build();
    // Descend to the subcommand that was given, such as `events list`.
    let mut command = &built;
    let mut flags = &matches;
    let mut names = Vec::new();
    while let Some((name, inner_flags)) = flags.subcommand() {
        command = command.find_subcommand(name).context("no such command")?;
        flags = inner_flags;
        names.push(name);
    }

    let path: Option<PathBuf> =
        flags.get_one("config").cloned().or_else(|| env("CGMETER_CONFIG").map(Into::into));
    let mut layer = match path {
        Some(path) => read_file(&path, &built)?,
        None => Layer::new(),
    };
    let may_be_grpc = mentions_grpc(flags, env, &layer);
    let mut environment = Environment { variable: env, may_be_grpc, warnings: Vec::new() };
    for (long, setting) in environment.settings(command) {
        remove_overridden(&mut layer, &long);
        layer.insert(long, setting);
    }
    let mut typed = Vec::new();
    for (long, arg) in options(command) {
        if flags.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine) {
            remove_overridden(&mut layer, long);
            typed.push(long);
        }
    }

    // A `from` or `since` in a file or a variable is meant for `top` and `why`. It must not stop
    // `stat` from measuring, so `stat` takes those two only as flags.
    if names == ["stat"] {
        layer.remove("from");
        layer.remove("since");
        // Nor must a time from there make it read the past and skip the command.
        if flags.contains_id("command") {
            layer.remove("until");
            layer.remove("at");
        }
    }

    layer.retain(|long, _| options(command).any(|(own, _)| own == long));
    let mode = Mode::new(command.get_name(), typed, |long| layer.contains_key(long));
    mode.check_typed()?;

    let mut cli = Cli::command();
    for (long, arg) in options(command) {
        let Some(Setting { values, origin }) = layer.remove(long) else { continue };
        if mode.passes_over_filter(long) {
            let warning =
                format!("{origin} is for measuring; to filter stored data, pass --{long}");
            environment.warnings.push(warning);
        }
        if !mode.takes_setting(long) {
            continue;
        }
        let values = checked(arg, values).context(origin)?;
        let subcommands: &[&str] = if arg.is_global_set() { &[] } else { &names };
        cli = mut_arg(cli, subcommands, arg.get_id(), |arg| arg.default_values(values));
    }
    let parsed = Cli::from_arg_matches(&self::matches(cli, args)?)?;
    mode.check_format(&parsed.command)?;
    Ok(Cli { warnings: environment.warnings, ..parsed })
}

/// Whether a flag, a variable or the file sets the OTLP protocol to gRPC.
fn mentions_grpc(flags: &ArgMatches, env: &dyn Fn(&str) -> Option<String>, file: &Layer) -> bool {
    let is_grpc = |protocol: &String| protocol.eq_ignore_ascii_case("grpc");
    let in_flags = flags.try_get_one("otlp_protocol").ok().flatten() == Some(&Protocol::Grpc);
    let in_variables = ["CGMETER_OTLP", "OTEL_EXPORTER_OTLP", "OTEL_EXPORTER_OTLP_METRICS"]
        .iter()
        .filter_map(|prefix| env(&format!("{prefix}_PROTOCOL")))
        .any(|protocol| is_grpc(&protocol));
    let in_file =
        file.get("otlp-protocol").and_then(|setting| setting.values.first()).is_some_and(is_grpc);
    in_flags || in_variables || in_file
}

/// Changes an argument of the subcommand that `names` leads to.
fn mut_arg(
    command: clap::Command,
    names: &[&str],
    id: &clap::Id,
    change: impl FnOnce(Arg) -> Arg,
) -> clap::Command {
    match names.split_first() {
        Some((name, rest)) => {
            command.mut_subcommand(name, |inner| mut_arg(inner, rest, id, change))
        }
        None => command.mut_arg(id, change),
    }
}

fn matches(command: clap::Command, args: &[OsString]) -> Result<ArgMatches> {
    command.try_get_matches_from(args).map_err(|err| {
        if err.kind() != ErrorKind::ValueValidation {
            err.exit();
        }
        // clap's own report of an invalid value would quote the value, which may be a secret.
        let flag = err.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
        anyhow!("{}: {}", flag.split(' ').next().unwrap_or_default(), reason(&err))
    })
}

/// The flags that a layer can set.
pub fn options(command: &clap::Command) -> impl Iterator<Item = (&str, &Arg)> {
    let longs = command.get_arguments().filter_map(|arg| Some((arg.get_long()?, arg)));
    longs.filter(|(long, _)| !["help", "version", "config"].contains(long))
}

/// Removes from `weaker` what a stronger layer overrides by setting `long`. Within one layer
/// `otlp-metrics-endpoint` beats `otlp-endpoint`, but across layers the stronger layer wins.
fn remove_overridden(weaker: &mut Layer, long: &str) {
    weaker.remove(long);
    if long == "otlp-endpoint" {
        weaker.remove("otlp-metrics-endpoint");
    }
    if long == "since" || long == "until" {
        weaker.remove("at");
    }
}

/// Reads the settings file. One file can serve every command, so a key is known if any of them has it.
fn read_file(path: &Path, cli: &clap::Command) -> Result<Layer> {
    let text = settings_file::read(path).context("--config")?;
    let place = |offset: usize| {
        let line = 1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
        format!("{}:{line}", path.display())
    };
    // Only the message: toml's own report would quote the line, secrets and all.
    let table: BTreeMap<Spanned<String>, Value> = toml::from_str(&text).map_err(|err| {
        anyhow!("{}: {}", place(err.span().map_or(0, |span| span.start)), err.message())
    })?;
    let commands =
        cli.get_subcommands().flat_map(|command| command.get_subcommands().chain([command]));
    let known: Vec<_> = commands.flat_map(options).map(|(long, _)| long).collect();

    let mut layer = Layer::new();
    for (key, value) in table {
        let place = place(key.span().start);
        let key = key.into_inner();
        if !known.contains(&key.as_str()) {
            let distance = |long: &&&str| strsim::damerau_levenshtein(long, &key.to_lowercase());
            match known
                .iter()
                .min_by_key(distance)
                .filter(|long| distance(long) <= MAX_TYPO_DISTANCE)
            {
                Some(nearest) => bail!("{place}: unknown key `{key}`; did you mean `{nearest}`?"),
                None => bail!("{place}: unknown key `{key}`; keys are the long flags' names"),
            }
        }
        // An empty value counts as unset, as in a variable. A template often leaves an empty string
        // for what it does not set.
        if value.as_str().is_some_and(|text| text.trim().is_empty()) {
            continue;
        }
        let origin = format!("{place}: {key}");
        let items = if let Value::Array(items) = value { items } else { vec![value] };
        let values =
            items.into_iter().map(scalar).collect::<Result<_>>().context(origin.clone())?;
        layer.insert(key, Setting { values, origin });
    }
    Ok(layer)
}

fn scalar(value: Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Float(number) => Ok(number.to_string()),
        Value::Boolean(truth) => Ok(truth.to_string()),
        Value::Datetime(time) => Ok(time.to_string()),
        other => bail!("expected a string, a number or a list of them, not a {}", other.type_str()),
    }
}

/// Returns the values if `arg`'s parser accepts each of them.
pub fn checked(arg: &Arg, mut values: Vec<String>) -> Result<Vec<String>> {
    let repeatable =
        matches!(arg.get_action(), ArgAction::Append) || arg.get_value_delimiter().is_some();
    ensure!(repeatable || values.len() == 1, "expected one value, not a list");
    if matches!(arg.get_action(), ArgAction::SetTrue) {
        values[0].make_ascii_lowercase();
    }
    let alone = Arg::new("value")
        .value_parser(arg.get_value_parser().clone())
        .value_delimiter(arg.get_value_delimiter())
        .ignore_case(arg.is_ignore_case_set());
    for value in &values {
        let trial = clap::Command::new("trial").arg(alone.clone());
        trial.try_get_matches_from(["trial", "--", value]).map_err(|err| anyhow!(reason(&err)))?;
    }
    Ok(values)
}

fn reason(err: &clap::Error) -> String {
    match (err.source(), err.get(ContextKind::InvalidValue), err.get(ContextKind::ValidValue)) {
        (Some(cause), ..) => cause.to_string(),
        (None, Some(value), Some(valid)) => format!("`{value}` is not one of {valid}"),
        _ => err.kind().to_string(),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::cli::variables::{OTEL_VARIABLES, OTLP_VARIABLES};
    use crate::cli::{Command, Exporter, RunArgs};

    fn run(flags: &[&str], env: &[(&str, &str)], config: &str) -> Result<Box<RunArgs>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, config).unwrap();
        let args = ["cgmeter", "run", "--config", file.path().to_str().unwrap()];
        let args: Vec<_> = args.iter().chain(flags).map(OsString::from).collect();
        let env = |name: &str| env.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
        match parse(&args, &env).map(|cli| cli.command) {
            Ok(Command::Run(args)) => Ok(args),
            Ok(_) => unreachable!(),
            Err(err) => bail!(format!("{err:#}").replace(file.path().to_str().unwrap(), "FILE")),
        }
    }

    fn url(flags: &[&str], env: &[(&str, &str)], config: &str) -> Option<String> {
        let destination = run(flags, env, config).unwrap().otlp.destination().unwrap();
        destination.map(|destination| destination.url.to_string())
    }

    #[test]
    fn a_flag_beats_the_environment_which_beats_the_file() {
        let env = [("OTEL_METRIC_EXPORT_INTERVAL", "2000")];
        let config = "interval = '3s'";
        let interval = |flags, env| run(flags, env, config).unwrap().interval.as_secs();
        assert_eq!(interval(&["--interval=1s"], &env), 1);
        assert_eq!(interval(&[], &env), 2);
        assert_eq!(interval(&[], &[("OTEL_METRIC_EXPORT_INTERVAL", "")]), 3);
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let config =
            "\u{feff}event = ['cs', 'faults']\r\nwait-buckets = '1ms, 2ms'\r\nformat = 'csv'\r\n";
        let args = run(&[], &[], config).unwrap();
        assert_eq!(args.measure.events.event, ["cs", "faults"]);
        assert_eq!(args.wait_buckets, [1, 2].map(Duration::from_millis));
    }

    #[test]
    fn endpoints_combine_as_the_specification_says() {
        let general = ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://a:1/base/");
        let exact = ("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", "http://b:2/exact");

        let check = |flags, env, expected: &str| assert_eq!(url(flags, env, "").unwrap(), expected);
        check(&[], std::slice::from_ref(&general), "http://a:1/base/v1/metrics");
        let both = [general, exact];
        check(&[], &both, "http://b:2/exact");
        check(&["--otlp-endpoint=http://c/v1/metrics"], &both, "http://c/v1/metrics");
        check(&[], &[("OTEL_METRICS_EXPORTER", "otlp")], "http://localhost:4318/v1/metrics");
        let flags = ["--otlp-protocol=grpc", "--otlp-endpoint=c:443"];
        check(&flags, &[], "https://c/");
        check(&flags, &[("OTEL_EXPORTER_OTLP_INSECURE", "TRUE")], "http://c:443/");
        check(&["--otlp-endpoint=http://fd00::7:4318"], &[], "http://[fd00::7]:4318/v1/metrics");
        assert_eq!(url(&[], &[], ""), None);
        assert_eq!(url(&[], &[general, ("OTEL_SDK_DISABLED", "true")], ""), None);
    }

    #[test]
    fn a_mistake_is_named_where_it_was_made() {
        let check = |flags, env, config, expected: &str| {
            assert_eq!(run(flags, env, config).err().unwrap().to_string(), expected);
        };
        check(
            &[],
            &[],
            "\nintervall = '1s'",
            "FILE:2: unknown key `intervall`; did you mean `interval`?",
        );
        check(
            &[],
            &[],
            "interval = 10",
            "FILE:1: interval: `10` is not a duration such as `500ms` or `10s`",
        );
        check(&[], &[], "interval = []", "FILE:1: interval: expected one value, not a list");
        check(&["--interval=1ms"], &[], "", "--interval: `1ms` is shorter than 10ms");
        check(
            &[],
            &[("CGMETER_OTLP_PROTOCOL", "http/json")],
            "",
            "CGMETER_OTLP_PROTOCOL: `http/json` is not one of http/protobuf, grpc",
        );
    }

    #[test]
    fn a_standard_variable_that_is_not_understood_is_unset_with_a_warning() {
        let env = [
            ("OTEL_EXPORTER_OTLP_METRICS_PROTOCOL", "http/json"),
            ("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", "collector:4317"),
            ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://general"),
            ("OTEL_EXPORTER_OTLP_HEADERS", "Authorization: hunter2=="),
            ("OTEL_METRIC_EXPORT_INTERVAL", "-5"),
            ("OTEL_METRICS_EXPORTER", "otlp, zipkin,Console"),
        ];
        assert_eq!(url(&[], &env, "").unwrap(), "http://general/v1/metrics");
        let args = run(&[], &env, "interval = '3s'").unwrap();
        assert!(
            args.interval.as_secs() == 3
                && args.otlp.exporter == [Exporter::Otlp, Exporter::Console]
        );
        let env = |name: &str| env.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
        let Cli { warnings, .. } = parse(&["cgmeter", "run"].map(OsString::from), &env).unwrap();
        assert!(warnings.len() == 5 && !warnings.concat().contains("hunter2"), "{warnings:#?}");
    }

    #[test]
    fn the_agent_warns_that_it_does_not_read_the_sdks_file() {
        for variable in ["OTEL_CONFIG_FILE", "OTEL_EXPERIMENTAL_CONFIG_FILE"] {
            let env = |name: &str| (name == variable).then(|| "/etc/sdk.yaml".to_owned());
            let warnings =
                |command| parse(&["cgmeter", command].map(OsString::from), &env).unwrap().warnings;
            assert!(matches!(&warnings("run")[..], [only] if only.contains(variable)));
            assert!(warnings("top").is_empty());
        }
    }

    #[test]
    fn the_prometheus_exporter_listens_where_its_variables_say() {
        let env = [
            ("OTEL_METRICS_EXPORTER", "prometheus"),
            ("OTEL_EXPORTER_PROMETHEUS_HOST", "127.0.0.2"),
        ];
        let address = |env| run(&[], env, "").unwrap().address().map(|address| address.to_string());
        assert_eq!(address(&env).unwrap(), "127.0.0.2:9464");
        assert_eq!(address(&env[..1]).unwrap(), "127.0.0.1:9464");
        assert_eq!(address(&env[1..]), None);
    }

    #[test]
    fn an_empty_name_is_unset() {
        let config = "service-name = ''\notlp-endpoint = ''\nresource-attributes = 'service.name='";
        let attributes = run(&["--node-name="], &[], config).unwrap().otlp.node().agent();
        assert!(attributes.iter().all(|pair| !pair.value.as_str().is_empty()), "{attributes:?}");
    }

    #[test]
    fn no_error_quotes_a_header() {
        let errors = [
            run(&["--otlp-headers=Bearer hunter2"], &[], ""),
            run(&[], &[("CGMETER_OTLP_HEADERS", "Authorization: hunter2==")], ""),
            run(&[], &[], "otlp-headers = 'a=hunter2"),
            run(&[], &[], "otlp-headers = 'a=hunter2%0A'"),
        ];
        for error in errors.map(|result| result.err().unwrap().to_string()) {
            assert!(!error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn the_reference_page_lists_every_flag_and_variable() {
        let page = include_str!("../../../docs/reference.md");
        let mut cli = Cli::command();
        cli.build();
        let flags = cli.get_subcommands().flat_map(options).map(|(long, _)| format!("--{long}"));
        let suffixes = OTLP_VARIABLES.map(|(_, suffix)| format!("_{suffix}`"));
        for name in flags.chain(suffixes).chain(OTEL_VARIABLES.map(|(_, name)| name.to_owned())) {
            assert!(page.contains(&name), "docs/reference.md lacks {name}");
        }
    }
}
