<?php
foreach (['HOST', 'NAME', 'USER', 'PASSWORD'] as $part) {
    define("DB_$part", getenv("WORDPRESS_DB_$part"));
}
define('DISABLE_WP_CRON', true);
$table_prefix = 'wp_';
require_once ABSPATH . 'wp-settings.php';
