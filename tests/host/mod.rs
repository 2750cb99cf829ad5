//! The end-to-end tests that need only this host. The table leaves the longest to `--lab`.

pub mod churn;
pub mod commands;
pub mod connections;
pub mod containers;
pub mod delivery;
pub mod events;
pub mod faults;
pub mod listen;
pub mod made_up_recordings;
pub mod names;
pub mod node;
pub mod otlp;
pub mod profile;
pub mod readers;
pub mod recording;
pub mod request_size;
pub mod score;
pub mod tenants;
pub mod terminals;
pub mod zones;
