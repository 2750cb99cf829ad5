//! The environment variables that stand for flags: our own `CGMETER_*`, and OpenTelemetry's `OTEL_*`.
//!
//! A wrong value in one of ours is an error. Operators inject OpenTelemetry's into every pod, with
//! values that are meant for other programs. So, as the specification says, one that is not
//! understood gets a warning and is then taken as unset.

use anyhow::{Result, ensure};
use clap::Arg;

use super::layers::{Setting, checked, options};
use super::{PROMETHEUS_PORT, values};

/// The flags that `OTEL_EXPORTER_OTLP_[METRICS_]SUFFIX` sets, by suffix.
pub const OTLP_VARIABLES: [(&str, &str); 8] = [
    ("otlp-protocol", "PROTOCOL"),
    ("otlp-headers", "HEADERS"),
    ("otlp-compression", "COMPRESSION"),
    ("otlp-timeout", "TIMEOUT"),
    ("otlp-insecure", "INSECURE"),
    ("otlp-certificate", "CERTIFICATE"),
    ("otlp-client-certificate", "CLIENT_CERTIFICATE"),
    ("otlp-client-key", "CLIENT_KEY"),
];

/// OpenTelemetry's other variables. Like those above, they apply only to `run`.
pub const OTEL_VARIABLES: [(&str, &str); 8] = [
    ("otlp-endpoint", "OTEL_EXPORTER_OTLP_ENDPOINT"),
    ("otlp-metrics-endpoint", "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT"),
    ("otlp-temporality", "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE"),
    ("otlp-histogram", "OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION"),
    ("exporter", "OTEL_METRICS_EXPORTER"),
    ("service-name", "OTEL_SERVICE_NAME"),
    ("resource-attributes", "OTEL_RESOURCE_ATTRIBUTES"),
    ("interval", "OTEL_METRIC_EXPORT_INTERVAL"),
];

/// These name an SDK's settings file, which by the specification replaces all the other variables.
const SDK_FILE_VARIABLES: [&str; 2] = ["OTEL_CONFIG_FILE", "OTEL_EXPERIMENTAL_CONFIG_FILE"];

pub struct Environment<'a> {
    /// Looks a variable up by name. An empty variable counts as unset.
    pub variable: &'a dyn Fn(&str) -> Option<String>,
    /// Whether OTLP may go over gRPC, whose endpoints need no scheme.
    pub may_be_grpc: bool,
    pub warnings: Vec<String>,
}

impl Environment<'_> {
    /// The settings that the environment gives `command`, each with its long flag. They are in the
    /// order of [`options`], so `otlp-endpoint` comes before `otlp-metrics-endpoint`.
    pub fn settings(&mut self, command: &clap::Command) -> Vec<(String, Setting)> {
        let is_run = command.get_name() == "run";
        let mut settings = Vec::new();
        for (long, arg) in options(command) {
            let name = format!("CGMETER_{}", long.to_uppercase().replace('-', "_"));
            if let Some(value) = (self.variable)(&name) {
                settings.push((long.to_owned(), Setting::of(value, name)));
            } else if is_run && let Some(setting) = self.otel_setting(long, arg) {
                settings.push((long.to_owned(), setting));
            }
        }
        for name in SDK_FILE_VARIABLES {
            if is_run && (self.variable)(name).is_some() {
                self.warnings.push(format!(
                    "ignoring {name}: cgmeter does not read that file; use the other OTEL_ \
                     variables, flags or --config"
                ));
            }
        }
        let sdk_disabled = (self.variable)("OTEL_SDK_DISABLED");
        if sdk_disabled.is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            let off = Setting::of("none".to_owned(), "OTEL_SDK_DISABLED".to_owned());
            settings.push(("exporter".to_owned(), off));
        }
        settings
    }

    /// The first of OpenTelemetry's variables for a flag that is set and understood.
    fn otel_setting(&mut self, long: &str, arg: &Arg) -> Option<Setting> {
        for (origin, value) in self.otel_variables(long) {
            let value = self.in_flag_syntax(long, arg, value);
            match self.check(long, arg, &value) {
                Ok(()) => return Some(Setting::of(value, origin)),
                Err(err) => self.warnings.push(format!("ignoring {origin}: {err}")),
            }
        }
        None
    }

    /// The names and values of OpenTelemetry's variables that are set for a flag, most specific first.
    fn otel_variables(&self, long: &str) -> Vec<(String, String)> {
        if long == "listen" {
            return Vec::from_iter(self.prometheus_address());
        }
        let suffixes = OTLP_VARIABLES.iter().filter(|(flag, _)| *flag == long);
        let names = suffixes.flat_map(|(_, suffix)| {
            ["METRICS_", ""].map(|signal| format!("OTEL_EXPORTER_OTLP_{signal}{suffix}"))
        });
        let others = OTEL_VARIABLES.iter().filter(|(flag, _)| *flag == long);
        let names = names.chain(others.map(|(_, name)| (*name).to_owned()));
        names.filter_map(|name| Some((name.clone(), (self.variable)(&name)?))).collect()
    }

    fn prometheus_address(&self) -> Option<(String, String)> {
        let exporters = (self.variable)("OTEL_METRICS_EXPORTER")?;
        if !exporters.to_lowercase().contains("prometheus") {
            return None;
        }
        let host = (self.variable)("OTEL_EXPORTER_PROMETHEUS_HOST");
        let port = (self.variable)("OTEL_EXPORTER_PROMETHEUS_PORT");
        if host.is_none() && port.is_none() {
            return None;
        }
        let host = host.as_deref().unwrap_or("localhost");
        let port = port.unwrap_or_else(|| PROMETHEUS_PORT.to_string());
        let address = format!("{host}:{port}");
        Some(("OTEL_EXPORTER_PROMETHEUS_HOST and _PORT".to_owned(), address))
    }

    /// Rewrites the value of one of OpenTelemetry's variables as the flag would take it.
    fn in_flag_syntax(&mut self, long: &str, arg: &Arg, value: String) -> String {
        match long {
            "interval" | "otlp-timeout" if value.parse::<u64>().is_ok() => value + "ms",
            // An exporter that we lack does not stop the others.
            "exporter" => {
                let (known, unknown): (Vec<_>, Vec<_>) = value
                    .split(',')
                    .map(str::trim)
                    .partition(|name| checked(arg, vec![name.to_string()]).is_ok());
                if known.is_empty() {
                    return value;
                }
                for name in unknown {
                    self.warnings.push(format!("ignoring `{name}` in OTEL_METRICS_EXPORTER"));
                }
                known.join(",")
            }
            _ => value,
        }
    }

    fn check(&self, long: &str, arg: &Arg, value: &str) -> Result<()> {
        checked(arg, vec![value.to_owned()])?;
        let needs_scheme = long.ends_with("endpoint") && !self.may_be_grpc;
        ensure!(
            !needs_scheme || values::endpoint(value)?.has_scheme,
            "it must start with http:// or https://, unless the protocol is grpc"
        );
        Ok(())
    }
}
