"""This module holds what transformers 5.27 fixes in the code of a model's router and experts.

A type that is not named here has a softmax router and plain experts, unless its fields say otherwise.
"""

from kernelctl.adopt.models.traits import model_types

# Scores are sigmoids, and a bias is added to them for choosing.
BIASED_SIGMOID = model_types("""
    afmoe axk1 axk2 bailing_hybrid beam deepseek_v3 deepseek_v32 dots3_note_text ergo exaone_moe glm4_moe glm4_moe_lite
    glm4v_moe_text glm5_next_text glm_moe_dsa hy_v3 hy_v4 hy_v4_vl_text kimi_linear laguna lfm2_moe mimo_v2_flash
    minicpm5_moe minimax_m2 minimax_m3_vl_text muse_spark_text nemotron_h param2moe sarvam_mla sarvam_moe solar_open
    step3p5
""")
# Scores are sigmoids, with no bias.
PLAIN_SIGMOID = model_types("flint llama4_text")
# A bias is added to scores of another kind.
OTHER_BIASED = model_types("deepseek_v4 ernie4_5_moe ernie4_5_vl_moe_text longcat_flash")
# The logits are float32, whatever the model's type.
FLOAT32_LOGITS = model_types("""
    afmoe axk1 axk2 bailing_hybrid beam deepseek_v2 deepseek_v3 deepseek_v32 dots3_note_text ernie4_5_moe
    ernie4_5_vl_moe_text exaone_moe flint glm4_moe glm4_moe_lite glm4v_moe_text glm5_next_text glm_moe_dsa granitemoe
    granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe hy_v3 hy_v4 hy_v4_vl_text kimi_linear laguna
    lara_mini longcat_flash mimo_v2_flash minicpm5_moe mistral_large4_text muse_spark_text nemotron_h param2moe
    sarvam_mla sarvam_moe solar_open unlimited_ocr_text
""")
# The experts are chosen in a way that `moe_route` does not have.
OTHER_ROUTING = model_types("doge inkling2_loop_text inkling2_text inkling_text kolibri1 kolibri1_1 phimoe zaya")

# The gate's and up's rows alternate, and both GEMMs have biases.
INTERLEAVED_WITH_BIASES = model_types("gpt_oss")
# The routing weight scales the expert's input.
WEIGHT_ON_INPUT = model_types("llama4_text")
# Each expert's output is normalised before the sum.
NORM_AFTER_EXPERT = model_types("ergo muse_spark_text")
