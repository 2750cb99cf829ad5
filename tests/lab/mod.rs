//! The end-to-end tests that need a guest or an outside program.

pub mod backends;
pub mod browser;
pub mod containers;
pub mod deploy;
pub mod faults;
pub mod given_kernel;
pub mod libvirt;
pub mod recording;
pub mod released;
pub mod report;
pub mod runtimes;
pub mod scraping;
pub mod terminal;

pub use cgmeter_tests::guest;
pub use cgmeter_tests::lab::{SOCKET, part};
