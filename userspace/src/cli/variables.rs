//! The variables that stand for flags: ours, which must be right, and OpenTelemetry's.
//!
//! Operators inject the latter into every pod, with values that are meant for other programs. So, as
//! the specification says, one that is not understood gets a warning and is then taken as unset.

use anyhow::{Result, ensure};
use clap::Arg;

use super::layers::{Setting, checked, options};
use super::values;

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

pub struct Environment<'a> {
    /// It gives no empty values.
    pub variable: &'a dyn Fn(&str) -> Option<String>,
    /// Whether OTLP may go over gRPC, whose endpoints need no scheme.
    pub may_be_grpc: bool,
    pub warnings: Vec<String>,
}

impl Environment<'_> {
    /// By long flag. They are in the order of `options`, so the general endpoint precedes the exact one.
    pub fn settings(&mut self, command: &clap::Command) -> Vec<(String, Setting)> {
        let (is_run, mut settings) = (command.get_name() == "run", Vec::new());
        for (long, arg) in options(command) {
            let origin = format!("CGMETER_{}", long.to_uppercase().replace('-', "_"));
            let own = (self.variable)(&origin).map(|value| Setting::of(value, origin));
            let setting = own.or_else(|| is_run.then(|| self.standard(long, arg))?);
            settings.extend(setting.map(|setting| (long.to_owned(), setting)));
        }
        if (self.variable)("OTEL_SDK_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true")) {
            let off = Setting::of("none".to_owned(), "OTEL_SDK_DISABLED".to_owned());
            settings.push(("exporter".to_owned(), off));
        }
        settings
    }

    /// The first of OpenTelemetry's variables for a flag that is set and understood.
    fn standard(&mut self, long: &str, arg: &Arg) -> Option<Setting> {
        for (origin, value) in self.candidates(long) {
            let value = self.in_our_terms(long, arg, value);
            match self.check(long, arg, &value) {
                Ok(()) => return Some(Setting::of(value, origin)),
                Err(err) => self.warnings.push(format!("ignoring {origin}: {err}")),
            }
        }
        None
    }

    fn candidates(&self, long: &str) -> Vec<(String, String)> {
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
        (self.variable)("OTEL_METRICS_EXPORTER")
            .filter(|it| it.to_lowercase().contains("prometheus"))?;
        let [host, port] = ["HOST", "PORT"]
            .map(|part| (self.variable)(&format!("OTEL_EXPORTER_PROMETHEUS_{part}")));
        host.as_ref().or(port.as_ref())?;
        let address = format!(
            "{}:{}",
            host.as_deref().unwrap_or("localhost"),
            port.as_deref().unwrap_or("9464")
        );
        Some(("OTEL_EXPORTER_PROMETHEUS_HOST and _PORT".to_owned(), address))
    }

    fn in_our_terms(&mut self, long: &str, arg: &Arg, value: String) -> String {
        match long {
            "interval" | "otlp-timeout" if value.parse::<u64>().is_ok() => value + "ms",
            // An exporter that we lack does not stop the others.
            "exporter" => {
                let (known, unknown): (Vec<_>, Vec<_>) = value
                    .split(',')
                    .map(str::trim)
                    .partition(|it| checked(arg, vec![it.to_string()]).is_ok());
                if known.is_empty() {
                    return value;
                }
                let ignored =
                    unknown.iter().map(|it| format!("ignoring `{it}` in OTEL_METRICS_EXPORTER"));
                self.warnings.extend(ignored);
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
