# A small task for each of lm-eval's four kinds of request. docs/server.md shows how to run them against the server.
# The path of the data is relative to the repository's root.
group: geography
task:
  - task: geography_loglikelihood
    output_type: loglikelihood
    dataset_path: json
    dataset_kwargs: &data
      data_files:
        test: examples/lm_eval/geography.jsonl
    test_split: test
    doc_to_text: "{{start}}"
    doc_to_target: " {{choices[answer]}}"
    metric_list:
      - {metric: perplexity, aggregation: perplexity, higher_is_better: false}
      - {metric: acc, aggregation: mean, higher_is_better: true}

  - task: geography_multiple_choice
    output_type: multiple_choice
    dataset_path: json
    dataset_kwargs: *data
    test_split: test
    description: "These sentences come from a school atlas, and each of them states a fact about the world.\n\n"
    doc_to_text: "{{start}}"
    doc_to_choice: choices
    doc_to_target: answer
    metric_list:
      - {metric: acc, aggregation: mean, higher_is_better: true}

  - task: geography_rolling
    output_type: loglikelihood_rolling
    dataset_path: json
    dataset_kwargs: *data
    test_split: test
    doc_to_text: ""
    doc_to_target: "{{start}} {{choices[answer]}}. {{more}}"
    metric_list:
      - {metric: bits_per_byte, aggregation: bits_per_byte, higher_is_better: false}

  - task: geography_generation
    output_type: generate_until
    dataset_path: json
    dataset_kwargs: *data
    test_split: test
    doc_to_text: "{{start}}"
    doc_to_target: " {{choices[answer]}}"
    generation_kwargs:
      until: [".", ",", "\n"]
      max_gen_toks: 8
    metric_list:
      - {metric: exact_match, aggregation: mean, higher_is_better: true}
