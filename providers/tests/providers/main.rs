//! One test program, so that it is linked once. Every server is one that a test starts on loopback.

mod aws_credentials;
mod aws_faults;
mod aws_inventory;
mod aws_moto;
mod command;
mod example;
mod local;
mod settings;
mod support;
