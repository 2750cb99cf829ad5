//! Loads that are refused threads, or that die.

use std::thread;

use anyhow::Result;
use clap::Subcommand;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::burn;

#[derive(Subcommand)]
pub enum Work {
    /// Try to start this many threads that sleep, and print how many were refused
    StartThreads {
        count: usize,
        /// Then sleep until killed
        #[arg(long)]
        stay: bool,
    },
    /// Abort once each of these threads has used this much CPU time
    Abort { threads: usize, burn_us: u64 },
}

impl Work {
    pub fn run(self) -> Result<()> {
        match self {
            Self::StartThreads { count, stay } => {
                let is_refused = |_: &usize| thread::Builder::new().spawn(sleep).is_err();
                println!("{}", (0..count).filter(is_refused).count());
                if stay {
                    sleep();
                }
                Ok(())
            }
            Self::Abort { threads, burn_us } => {
                set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
                let (burnt, has_burnt) = std::sync::mpsc::channel();
                for _ in 0..threads {
                    let burnt = burnt.clone();
                    thread::spawn(move || {
                        burn(burn_us);
                        let _ = burnt.send(());
                        sleep();
                    });
                }
                has_burnt.iter().take(threads).for_each(drop);
                std::process::abort()
            }
        }
    }
}

fn sleep() {
    loop {
        thread::park();
    }
}
