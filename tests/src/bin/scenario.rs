//! Runs the named scenarios. A guest's `init` calls it, and the verdict goes to the console.

use std::process::ExitCode;

use cgmeter_tests::scenarios::Scenario;

fn main() -> ExitCode {
    for name in std::env::args().skip(1) {
        println!("scenario {name}");
        if let Err(err) = Scenario::named(&name).and_then(|scenario| scenario.run()) {
            println!("verdict: failed: {err:#}");
            return ExitCode::FAILURE;
        }
    }
    println!("verdict: passed");
    ExitCode::SUCCESS
}
