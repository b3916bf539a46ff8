# Values for the prometheus-adapter Helm chart, which gives the autoscaler its metric.
rules:
  external:
    - seriesQuery: 'feedline_wanted_executors{namespace!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
      # The autoscaler adds up all series, so a dispatcher that is scraped twice would count twice.
      metricsQuery: max(<<.Series>>{<<.LabelMatchers>>})
