mod chat;
mod commands;
mod crashes;
mod limits;
mod operations;
mod queues;
mod rumqttc_client;
mod startup;

use messaging_testkit::Process;

const BINARY: &str = env!("CARGO_BIN_EXE_messagingd");

async fn start(extra: &str) -> Process {
    Process::start(messaging_testkit::chosen_binary(BINARY), extra).await
}
