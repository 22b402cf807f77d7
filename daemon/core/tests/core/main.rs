mod config;
mod http;
mod sessions;
mod store;
mod users;
