mod config;
mod http;
mod store;
mod users;
